#include "signature.h"

#include <algorithm>
#include <charconv>

namespace torchext {
namespace {

using Type = ArgumentType;

constexpr std::pair<Bytes, Type> kScalars[] = {
    {"i1", {Type::kBool, 1}},      {"u1", {Type::kBool, 1}},       {"i8", {Type::kSigned, 1}},
    {"i16", {Type::kSigned, 2}},   {"i32", {Type::kSigned, 4}},    {"i64", {Type::kSigned, 8}},
    {"u8", {Type::kUnsigned, 1}},  {"u16", {Type::kUnsigned, 2}},  {"u32", {Type::kUnsigned, 4}},
    {"u64", {Type::kUnsigned, 8}}, {"fp16", {Type::kHalf, 2}},     {"bf16", {Type::kBfloat, 2}},
    {"fp32", {Type::kFloat, 4}},   {"f32", {Type::kFloat, 4}},     {"fp64", {Type::kDouble, 8}},
};

[[noreturn]] void unknown_type(const Argument& argument) {
  throw Error{TORCHEXT_BAD_ARGUMENT,
              "the loader cannot pass " + std::string(argument.name) + ", of type " + std::string(argument.type),
              {"it passes pointers, integers and floats"},
              "launch this kernel through Triton, under torchext.enable()"};
}

std::string describe(const Parameter& parameter) {
  return parameter.pointer ? "a pointer" : "a value of " + std::to_string(parameter.size) + " bytes";
}

}  // namespace

ArgumentType parse_type(const Argument& argument) {
  Bytes rest = argument.type;
  Bytes base = next_field(rest, ':');
  auto scalar = std::find_if(std::begin(kScalars), std::end(kScalars), [&](auto& row) { return row.first == base; });
  if (scalar == std::end(kScalars) && !starts_with(base, "*")) unknown_type(argument);
  Type type = scalar == std::end(kScalars) ? Type{Type::kPointer, 8} : scalar->second;
  while (!rest.empty()) {
    Bytes assumption = next_field(rest, ':');
    const char* end = assumption.data() + assumption.size();
    if (assumption == "2g") {
      type.within_2gib = true;
    } else if (std::from_chars(assumption.data(), end, type.multiple).ptr != end || type.multiple == 0) {
      unknown_type(argument);
    }
  }
  return type;
}

size_t count_hidden_arguments(const std::vector<Argument>& signature, const KernelLayout& layout) {
  std::vector<Type> types;
  for (const Argument& argument : signature) types.push_back(parse_type(argument));
  const std::vector<Parameter>& parameters = layout.parameters;
  if (parameters.size() < types.size()) {
    bad_bundle("the signature has " + std::to_string(types.size()) + " arguments, and the code takes " +
               std::to_string(parameters.size()));
  }
  for (size_t i = 0; i < parameters.size(); ++i) {
    const bool hidden = i >= types.size();
    const Type type = hidden ? Type{Type::kPointer, 8} : types[i];
    if (parameters[i].size == type.size && parameters[i].pointer == (type.kind == Type::kPointer)) continue;
    std::string expected = hidden ? "the signature has no argument " + std::to_string(i + 1)
                                  : "the argument " + std::string(signature[i].name) + " is " +
                                        std::string(signature[i].type);
    bad_bundle(expected + ", and the code takes " + describe(parameters[i]) + " there");
  }
  return parameters.size() - types.size();
}

}  // namespace torchext
