#include "target_id.h"

#include <algorithm>
#include <utility>

namespace torchext {
namespace {

// Each generic target, and the processors that run its code.
constexpr std::pair<Bytes, Bytes> kGenerics[] = {
    {"gfx9-generic", "gfx900 gfx902 gfx904 gfx906 gfx909 gfx90c"},
    {"gfx9-4-generic", "gfx942 gfx950"},
    {"gfx10-1-generic", "gfx1010 gfx1011 gfx1012 gfx1013"},
    {"gfx10-3-generic", "gfx1030 gfx1031 gfx1032 gfx1033 gfx1034 gfx1035 gfx1036"},
    {"gfx11-generic", "gfx1100 gfx1101 gfx1102 gfx1103 gfx1150 gfx1151 gfx1152 gfx1153"},
    {"gfx12-generic", "gfx1200 gfx1201"},
};

bool lists(Bytes list, char separator, Bytes item) {
  while (!list.empty()) {
    if (next_field(list, separator) == item) return true;
  }
  return false;
}

bool covers(Bytes generic, Bytes processor) {
  return std::any_of(std::begin(kGenerics), std::end(kGenerics),
                     [&](const auto& row) { return row.first == generic && lists(row.second, ' ', processor); });
}

Bytes processor_of(Bytes id) { return next_field(id, ':'); }

}  // namespace

std::optional<std::string> mismatch(Bytes target, Bytes device) {
  Bytes wanted = next_field(target, ':');
  Bytes present = next_field(device, ':');
  if (wanted != present && !covers(wanted, present)) return "another processor";
  // A setting that the code does not name may be either way. One that it names must be the device's.
  while (!target.empty()) {
    Bytes setting = next_field(target, ':');
    if (setting.empty() || (setting.back() != '+' && setting.back() != '-')) return "not a target ID";
    if (!lists(device, ':', setting)) {
      return "needs " + std::string(setting.substr(0, setting.size() - 1)) + (setting.back() == '+' ? " on" : " off");
    }
  }
  return std::nullopt;
}

std::optional<size_t> select_target(const std::vector<Bytes>& targets, Bytes device) {
  auto rank = [&](Bytes target) {
    return std::pair(processor_of(target) == processor_of(device), std::count(target.begin(), target.end(), ':'));
  };
  std::optional<size_t> best;
  for (size_t i = 0; i < targets.size(); ++i) {
    if (!mismatch(targets[i], device) && (!best || rank(targets[i]) > rank(targets[*best]))) best = i;
  }
  return best;
}

}  // namespace torchext
