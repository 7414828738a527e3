// Functions that return a constant, to stand in the vtables of torch's device hooks.
//
// They are native because torch asks from threads and destructors that cannot run Python. The C
// calling conventions let such a function ignore its arguments, and return an integer, a bool or a
// pointer in the same register.

#include <array>
#include <cstddef>
#include <cstdint>
#include <utility>

#include "export.h"

namespace {

using Answer = std::intptr_t (*)();
constexpr std::size_t kCapacity = 16;

std::array<std::intptr_t, kCapacity> values;
std::size_t used = 0;

template <std::size_t Index>
std::intptr_t answer() {
  return values[Index];
}

template <std::size_t... Indices>
constexpr std::array<Answer, kCapacity> make_answers(std::index_sequence<Indices...>) {
  return {&answer<Indices>...};
}

constexpr auto kAnswers = make_answers(std::make_index_sequence<kCapacity>{});

}  // namespace

// A function that returns `value`, or null once there are too many different values. Not thread-safe.
TORCHEXT_EXPORT Answer torchext_constant_function(std::intptr_t value) {
  for (std::size_t index = 0; index < used; ++index) {
    if (values[index] == value) return kAnswers[index];
  }
  if (used == kCapacity) return nullptr;
  values[used] = value;
  return kAnswers[used++];
}
