/* Classifies a photo with an ImageNet model that takes bytes, such as a quantized MobileNet.
 *
 *     make MODEL=mobilenet_v2_int8.tflite
 *     build/host/classify cat.jpg imagenet_labels.txt
 */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define STB_IMAGE_IMPLEMENTATION
#define STBI_ONLY_JPEG
#define STBI_ONLY_PNG
#include <stb_image.h>

#include "net.h"

static void fail(const char *what, const char *why) {
    fprintf(stderr, "%s: %s\n", what, why);
    exit(1);
}

/* Each pixel is the mean of the part of the photo that it covers. */
static void read_photo(const char *path, uint8_t *pixels, int64_t height, int64_t width) {
    int columns, rows, channels;
    uint8_t *photo = stbi_load(path, &columns, &rows, &channels, 3);
    if (!photo) fail(path, stbi_failure_reason());
    for (int64_t n = 0; n < height * width * 3; n++) {
        const int64_t y = n / 3 / width, x = n / 3 % width;
        int64_t sum = 0, count = 0;
        for (int64_t row = y * rows / height; row * height < (y + 1) * rows; row++) {
            for (int64_t at = x * columns / width; at * width < (x + 1) * columns; at++) {
                sum += photo[(row * columns + at) * 3 + n % 3];
                count++;
            }
        }
        pixels[n] = (uint8_t)((sum + count / 2) / count);
    }
    stbi_image_free(photo);
}

/* The file has a line for each class. */
static void read_labels(const char *path, char (*labels)[256], size_t classes) {
    FILE *file = fopen(path, "r");
    char line[sizeof *labels];
    size_t count = 0;
    if (!file) fail(path, "it cannot be opened");
    for (; fgets(line, sizeof line, file); count++) {
        line[strcspn(line, "\r\n")] = '\0';
        if (count < classes) strcpy(labels[count], line + 3 * !strncmp(line, "\xEF\xBB\xBF", 3));
    }
    fclose(file);
    if (count != classes) fail(path, "it must have one line for each of the model's classes");
}

int main(int argc, char **argv) {
    const net_tensor_t *source = &net_inputs[0], *result = &net_outputs[0];
    if (argc != 3) fail("usage", "classify PHOTO LABELS");
    if (NET_INPUTS != 1 || NET_OUTPUTS != 1 || NET_NEEDS_RESIZE || source->type != NET_UINT8 ||
        source->rank != 4 || source->shape[0] != 1 || source->shape[3] != 3 ||
        result->type != NET_UINT8 || result->scale_count != 1) {
        fail(source->name, "the model must take one RGB image of bytes, and give quantized bytes");
    }
    const size_t classes = result->bytes;
    uint8_t *pixels = malloc(source->bytes), *scores = malloc(classes);
    char(*labels)[256] = calloc(classes, sizeof *labels);
    if (!pixels || !scores || !labels) fail("classify", "there is too little memory");
    read_photo(argv[1], pixels, source->shape[1], source->shape[2]);
    read_labels(argv[2], labels, classes);

    net_t *net;
    const void *inputs[] = {pixels};
    void *outputs[] = {scores};
    int code = net_create(&net, 0);
    if (!code) code = net_run(net, inputs, outputs);
    net_destroy(net);
    if (code) fail("the model failed", net_error(code));

    for (int shown = 0, score = 255; score >= 0; score--) {
        for (size_t n = 0; n < classes && shown < 5; n++) {
            if (scores[n] != score) continue;
            const double share = result->scales[0] * (double)(score - result->zero_points[0]);
            printf("%5.1f%%  %s\n", 100 * share, labels[n]);
            shown++;
        }
    }
    free(pixels);
    free(scores);
    free(labels);
    return 0;
}
