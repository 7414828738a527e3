// Bounds-checked access to untrusted bytes. Every reader in the loader goes through these.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "error.h"

namespace torchext {

using Bytes = std::string_view;

inline Bytes range(Bytes data, uint64_t offset, uint64_t size, const char* what) {
  if (offset > data.size() || size > data.size() - offset) {
    throw Error{TORCHEXT_BAD_BUNDLE,
                std::string(what) + " is cut short or damaged",
                {"it needs " + std::to_string(size) + " bytes at offset " + std::to_string(offset) +
                 ", and the data ends at " + std::to_string(data.size())}};
  }
  return data.substr(offset, size);
}

inline uint64_t little_endian(Bytes data, uint64_t offset, unsigned size, const char* what) {
  Bytes field = range(data, offset, size, what);
  uint64_t value = 0;
  while (size--) value = value << 8 | static_cast<uint8_t>(field[size]);
  return value;
}

// Reads forwards.
class Cursor {
 public:
  Cursor(Bytes data, const char* what) : data_(data), what_(what) {}

  size_t position() const { return position_; }
  size_t remaining() const { return data_.size() - position_; }

  Bytes take(uint64_t size) {
    Bytes taken = range(data_, position_, size, what_);
    position_ += size;
    return taken;
  }
  uint64_t little(unsigned size) { return little_endian(take(size), 0, size, what_); }
  uint64_t big(unsigned size) {
    uint64_t value = 0;
    for (char byte : take(size)) value = value << 8 | static_cast<uint8_t>(byte);
    return value;
  }

 private:
  Bytes data_;
  const char* what_;
  size_t position_ = 0;
};

inline bool starts_with(Bytes text, Bytes prefix) { return text.substr(0, prefix.size()) == prefix; }

// Removes and returns the text before the first `separator`, or all of it.
inline Bytes next_field(Bytes& text, char separator) {
  size_t end = text.find(separator);
  Bytes field = text.substr(0, end);
  text.remove_prefix(end == Bytes::npos ? text.size() : end + 1);
  return field;
}

}  // namespace torchext
