"""The architectures: each one's library, its name there, its input's size, and its settings."""

_MINILM = {"hidden_size": 384, "num_hidden_layers": 6, "intermediate_size": 1536}
_WHISPER_TINY = {"d_model": 384, "encoder_layers": 4, "decoder_layers": 1}
_UNET = {
    "block_out_channels": (32, 64, 128),
    "down_block_types": ("DownBlock2D",) * 3,
    "up_block_types": ("UpBlock2D",) * 3,
    "layers_per_block": 1,
}
ARCHITECTURES = {
    "resnet18": ("torchvision", "resnet18", 224),
    "resnext50": ("torchvision", "resnext50_32x4d", 224),
    "densenet121": ("torchvision", "densenet121", 224),
    "squeezenet": ("torchvision", "squeezenet1_1", 224),
    "shufflenet_v2": ("torchvision", "shufflenet_v2_x1_0", 224),
    "regnet_y": ("torchvision", "regnet_y_400mf", 224),
    "mobilenet_v3": ("torchvision", "mobilenet_v3_large", 224),
    "efficientnet_b0": ("torchvision", "efficientnet_b0", 224),
    "swin_t": ("torchvision", "swin_t", 224),
    "lraspp": ("torchvision", "lraspp_mobilenet_v3_large", 512),
    "r2plus1d": ("torchvision", "r2plus1d_18", 64),
    "mobilenet_v4": ("timm", "mobilenetv4_conv_small", 224),
    "efficientnet_v2": ("timm", "tf_efficientnetv2_b0", 224),
    "convnext": ("timm", "convnext_atto", 224),
    "ghostnet": ("timm", "ghostnet_100", 224),
    "mobilevit": ("timm", "mobilevit_xxs", 256),
    "efficientvit": ("timm", "efficientvit_b0", 224),
    "vit_tiny": ("timm", "vit_tiny_patch16_224", 224),
    "yolov8n": ("ultralytics", "yolov8n", 640),
    "yolo11n": ("ultralytics", "yolo11n", 640),
    "minilm": ("transformers", "bert", 384, _MINILM),
    "distilbert": ("transformers", "distilbert", 128),
    "clip": ("transformers", "clip_vision_model", 224),
    "segformer": ("transformers", "segformer", 256),
    "whisper": ("transformers", "whisper", 3000, _WHISPER_TINY),
    "unet": ("diffusers", "UNet2DModel", 64, _UNET),
}
QUANTIZED = {
    "resnet18_int8": ("resnet18", "static"),
    "mobilenet_v3_int8": ("mobilenet_v3", "static"),
    "yolov8n_int8": ("yolov8n", "static"),
    "minilm_int8": ("minilm", "dynamic"),
    "minilm_int4": ("minilm", "blocks"),
}
"""Each one's architecture, and how ONNX Runtime's tools quantize it."""
