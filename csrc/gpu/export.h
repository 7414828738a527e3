#pragma once

#define TORCHEXT_EXPORT extern "C" __attribute__((visibility("default")))
