// The libFuzzer target: all that the loader reads before it calls HIP. test_fuzz.py builds and runs it.
#include "bundle.cpp"
#include "code_object.cpp"
#include "kernel_layout.cpp"
#include "signature.cpp"
#include "target_id.cpp"

using namespace torchext;

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  const Bytes input(reinterpret_cast<const char*>(data), size);
  auto check_inside = [&](Bytes part) {
    if (!part.empty() && (part.data() < input.data() || part.data() + part.size() > input.data() + size)) abort();
  };
  auto read_code = [&](Bytes code, Bytes symbol, const std::vector<Argument>& signature) {
    try {
      const CodeObject object = read_code_object(code);
      for (Bytes part : {object.text, object.comment, object.metadata}) check_inside(part);
      const KernelLayout layout = read_kernel_layout(code, symbol);
      mismatch(layout.target, "gfx942:sramecc+:xnack-");
      count_hidden_arguments(signature, layout);
    } catch (const Error&) {
    }
  };
  read_code(input, "total", {{"out", "*fp32:16"}});
  try {
    const Bundle bundle = read_bundle(input);
    check_inside(bundle.name);
    check_inside(bundle.notes);
    std::vector<Bytes> targets;
    for (const Slice& slice : bundle.slices) {
      for (Bytes part : {slice.target, slice.code, slice.launch.symbol}) check_inside(part);
      targets.push_back(slice.target);
      read_code(slice.code, slice.launch.symbol, bundle.signature);
    }
    for (Bytes device : {"gfx942:sramecc+:xnack-", "gfx1100"}) {
      if (auto index = select_target(targets, device); index && mismatch(targets.at(*index), device)) abort();
    }
  } catch (const Error&) {
  }
  return 0;
}
