#include "kernel_layout.h"

#include <optional>

#include "code_object.h"

namespace torchext {
namespace {

// As much of MessagePack as the metadata needs. It does not recurse, so nesting cannot exhaust the stack.
class Unpacker {
 public:
  explicit Unpacker(Bytes data) : in_(data, "the code object's metadata") {}

  uint64_t number() { return expect(kNumber); }
  Bytes string() { return in_.take(expect(kString)); }

  // `visit` reads or skips one item.
  template <typename Visit>
  void array(Visit visit) {
    for (uint64_t count = expect(kArray); count--;) visit();
  }

  // `visit` is given each key, and reads or skips its value.
  template <typename Visit>
  void map(Visit visit) {
    for (uint64_t count = expect(kMap); count--;) visit(string());
  }

  void skip() {
    for (uint64_t pending = 1; pending--;) {
      auto [kind, size] = head();
      if (kind == kString || kind == kOther) in_.take(size);
      if (kind == kArray) pending += size;
      if (kind == kMap) pending += 2 * size;
    }
  }

 private:
  enum Kind { kNumber, kString, kArray, kMap, kOther };

  // The next item's kind, with its value, length or count.
  std::pair<Kind, uint64_t> head() {
    const unsigned tag = in_.big(1);
    if (tag <= 0x7f) return {kNumber, tag};
    if (tag <= 0x8f) return {kMap, tag & 0xf};
    if (tag <= 0x9f) return {kArray, tag & 0xf};
    if (tag <= 0xbf) return {kString, tag & 0x1f};
    if (tag <= 0xc3 || tag >= 0xe0) return {kOther, 0};                           // nil, booleans, small negatives
    if (tag <= 0xc6) return {kOther, in_.big(1 << (tag - 0xc4))};                 // binary
    if (tag == 0xca || tag == 0xcb) return {kOther, 4 << (tag - 0xca)};           // floats
    if (tag >= 0xcc && tag <= 0xcf) return {kNumber, in_.big(1 << (tag - 0xcc))};
    if (tag >= 0xd0 && tag <= 0xd3) return {kOther, 1 << (tag - 0xd0)};           // signed integers
    if (tag >= 0xd9 && tag <= 0xdb) return {kString, in_.big(1 << (tag - 0xd9))};
    if (tag == 0xdc || tag == 0xdd) return {kArray, in_.big(2 << (tag - 0xdc))};
    if (tag == 0xde || tag == 0xdf) return {kMap, in_.big(2 << (tag - 0xde))};
    bad_bundle("the code object's metadata is damaged");
  }

  uint64_t expect(Kind wanted) {
    auto [kind, value] = head();
    if (kind != wanted) bad_bundle("the code object's metadata is damaged");
    return value;
  }

  Cursor in_;
};

void read_parameter(Unpacker& in, std::vector<Parameter>& parameters) {
  uint64_t size = 0;
  Bytes kind;
  in.map([&](Bytes key) {
    if (key == ".size") size = in.number();
    else if (key == ".value_kind") kind = in.string();
    else in.skip();
  });
  if (!starts_with(kind, "hidden_")) parameters.push_back({size, kind == "global_buffer"});
}

Bytes read_kernel(Unpacker& in, KernelLayout& layout) {
  Bytes name;
  in.map([&](Bytes key) {
    if (key == ".name") name = in.string();
    else if (key == ".args") in.array([&] { read_parameter(in, layout.parameters); });
    else if (key == ".group_segment_fixed_size") layout.static_lds = in.number();
    else if (key == ".wavefront_size") layout.wave_size = in.number();
    else if (key == ".max_flat_workgroup_size") layout.max_workgroup_size = in.number();
    else in.skip();
  });
  return name;
}

}  // namespace

KernelLayout read_kernel_layout(Bytes code, Bytes symbol) {
  Unpacker in(read_code_object(code).metadata);
  std::optional<KernelLayout> found;
  Bytes triple;
  in.map([&](Bytes key) {
    if (key == "amdhsa.target") {
      triple = in.string();
    } else if (key == "amdhsa.kernels") {
      in.array([&] {
        KernelLayout layout;
        if (read_kernel(in, layout) == symbol) found = std::move(layout);
      });
    } else {
      in.skip();
    }
  });
  if (!found) bad_bundle("the code object has no kernel named " + std::string(symbol));
  if (size_t processor = triple.find("gfx"); processor != Bytes::npos) found->target = triple.substr(processor);
  return *found;
}

}  // namespace torchext
