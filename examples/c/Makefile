# make MODEL=mobilenet_v2_int8.tflite
# make MODEL=mobilenet_v2_int8.tflite TARGET=cortex-a76 CC=aarch64-linux-gnu-gcc
# make MODEL=mobilenet_v2_int8.tflite TARGET=mali-g610
#
# It needs stb's headers, which Debian has as libstb-dev.
TARGET ?= host
EDGEFUSE ?= edgefuse
STB ?= /usr/include/stb
CFLAGS ?= -O2 -Wall -Wextra
BUILD ?= build/$(TARGET)
HERE := $(dir $(lastword $(MAKEFILE_LIST)))

$(BUILD)/classify: $(HERE)classify.c $(BUILD)/net.h
	if [ -f $(BUILD)/net.c ]; then net="$(BUILD)/net.c -lOpenCL"; else net=$(BUILD)/libnet.a; fi; \
	$(CC) $(CFLAGS) -I$(BUILD) -isystem $(STB) $< $$net -lm -lpthread $(LDFLAGS) -o $@

# It is written anew each time, because MODEL may name another file.
.PHONY: $(BUILD)/net.h
$(BUILD)/net.h:
	$(if $(MODEL),,$(error name the model, as in: make MODEL=mobilenet_v2_int8.tflite))
	$(EDGEFUSE) compile "$(MODEL)" --target $(TARGET) --c $(BUILD) --name net
