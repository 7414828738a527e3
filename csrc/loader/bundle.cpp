#include "bundle.h"

#include <algorithm>
#include <charconv>

namespace torchext {
namespace {

constexpr Bytes kMagic = "__CLANG_OFFLOAD_BUNDLE__";
constexpr Bytes kHostMagic = "torchext\t";

struct Entry {
  Bytes id;
  uint64_t offset;
  Bytes content;
};

void check_magic(Bytes data) {
  if (starts_with(data, kMagic)) return;
  if (starts_with(data, "CCOB")) {
    uint64_t version = little_endian(data, 4, 2, "the compressed bundle's header");
    uint64_t method = little_endian(data, 6, 2, "the compressed bundle's header");
    const char* method_name = method == 0 ? "zlib" : method == 1 ? "zstd" : "an unknown method";
    throw Error{TORCHEXT_BAD_BUNDLE,
                "compressed offload bundles are not supported",
                {"this one is CCOB version " + std::to_string(version) + ", compressed with " + method_name},
                "take it apart with clang-offload-bundler --unbundle, or bundle it without -compress"};
  }
  const char* evidence = data.empty()                    ? "it is empty"
                         : starts_with(data, "\177ELF") ? "it is a bare ELF file"
                                                         : "it does not start with __CLANG_OFFLOAD_BUNDLE__";
  throw Error{TORCHEXT_BAD_BUNDLE, "the data is not a clang offload bundle", {evidence}};
}

void check_limit(const char* what, uint64_t value, uint64_t limit) {
  if (value > limit) {
    bad_bundle("the bundle has " + std::to_string(value) + " " + what + ", and the limit is " + std::to_string(limit));
  }
}

void check_disjoint(std::vector<Entry> entries, uint64_t table_end) {
  std::sort(entries.begin(), entries.end(), [](const Entry& a, const Entry& b) { return a.offset < b.offset; });
  uint64_t end = table_end;
  for (const Entry& entry : entries) {
    if (entry.content.empty()) continue;
    if (entry.offset < end) bad_bundle("the entry " + std::string(entry.id) + " overlaps another part of the bundle");
    end = entry.offset + entry.content.size();
  }
}

std::vector<Entry> read_entries(Bytes data) {
  Cursor table(data, "the bundle's entry table");
  table.take(kMagic.size());
  uint64_t count = table.little(8);
  check_limit("entries", count, kMaxEntries);
  if (count == 0) bad_bundle("the bundle has no entries");
  std::vector<Entry> entries;
  while (count--) {
    uint64_t offset = table.little(8);
    uint64_t size = table.little(8);
    uint64_t id_size = table.little(8);
    check_limit("bytes in an entry's ID", id_size, kMaxIdBytes);
    Bytes id = table.take(id_size);
    if (id.empty() || !std::all_of(id.begin(), id.end(), [](char c) { return c > ' ' && c <= '~'; })) {
      bad_bundle("an entry's ID is not printable text");
    }
    entries.push_back({id, offset, range(data, offset, size, "an entry of the bundle")});
  }
  check_disjoint(entries, table.position());
  return entries;
}

// An ID is KIND-ARCH-VENDOR-OS-[ENVIRONMENT]-TARGET, and older tools wrote one dash before the target.
// An entry that HIP would not take keeps its whole ID, which matches no GPU.
Bytes target_of(Bytes id) {
  Bytes rest = id;
  Bytes kind = next_field(rest, '-');
  constexpr Bytes triple = "amdgcn-amd-amdhsa-";
  if ((kind != "hip" && kind != "hipv4" && kind != "hcc") || !starts_with(rest, triple)) return id;
  size_t processor = rest.find("-gfx");
  return processor == Bytes::npos ? id : rest.substr(processor + 1);
}

uint32_t next_number(Bytes& line, const char* what, uint32_t least, uint32_t most) {
  Bytes field = next_field(line, '\t');
  uint32_t value = 0;
  auto [end, failure] = std::from_chars(field.data(), field.data() + field.size(), value);
  if (failure != std::errc() || end != field.data() + field.size() || value < least || value > most) {
    bad_bundle(std::string("the bundle's host entry gives a slice an impossible ") + what);
  }
  return value;
}

void read_launch(Bytes line, std::vector<Slice>& slices) {
  Bytes target = next_field(line, '\t');
  auto slice = std::find_if(slices.begin(), slices.end(), [&](const Slice& s) { return s.target == target; });
  if (slice == slices.end() || !slice->launch.symbol.empty()) {
    bad_bundle("the bundle's host entry and its code objects disagree about " + std::string(target.substr(0, 64)));
  }
  Launch& launch = slice->launch;
  launch.symbol = next_field(line, '\t');
  launch.warps = next_number(line, "number of warps", 1, UINT16_MAX);
  launch.wave_size = next_number(line, "wave size", 32, 64);
  launch.lds = next_number(line, "LDS size", 0, UINT32_MAX);
  launch.scratch = next_number(line, "scratch size", 0, UINT32_MAX);
  launch.scratch_align = next_number(line, "scratch alignment", 1, UINT32_MAX);
  launch.cooperative = next_number(line, "cooperative flag", 0, 1);
}

void read_host_entry(Bytes text, Bundle& bundle) {
  if (text.back() != '\n' || text.find('\0') != Bytes::npos) bad_bundle("the bundle's host entry is damaged");
  Bytes version = next_field(text, '\n').substr(kHostMagic.size());
  if (version != "1") {
    throw Error{TORCHEXT_BAD_BUNDLE,
                "the bundle has format " + std::string(version.substr(0, 16)) + ", and this torchext reads format 1",
                {},
                "upgrade torchext, or build the kernel again with this one"};
  }
  bundle.foreign = false;
  while (!text.empty()) {
    Bytes line = next_field(text, '\n');
    Bytes kind = next_field(line, '\t');
    if (kind == "name") {
      bundle.name = next_field(line, '\t');
    } else if (kind == "argument") {
      Bytes name = next_field(line, '\t');
      bundle.signature.push_back({name, next_field(line, '\t')});
      check_limit("arguments", bundle.signature.size(), kMaxArguments);
    } else if (kind == "slice") {
      read_launch(line, bundle.slices);
    } else if (kind == "notes") {
      bundle.notes = next_field(line, '\t');
    }
  }
  for (const Slice& slice : bundle.slices) {
    if (slice.launch.symbol.empty()) bad_bundle("the bundle has no launch values for " + std::string(slice.target));
  }
}

}  // namespace

void check_bundle_size(uint64_t size) { check_limit("bytes", size, kMaxBundleBytes); }

Bundle read_bundle(Bytes data) {
  check_bundle_size(data.size());
  check_magic(data);
  Bundle bundle;
  const std::vector<Entry> entries = read_entries(data);
  const Entry* host = nullptr;
  for (const Entry& entry : entries) {
    if (starts_with(entry.id, "host-")) {
      if (host) bad_bundle("the bundle has two host entries");
      host = &entry;
      continue;
    }
    Bytes target = target_of(entry.id);
    for (const Slice& other : bundle.slices) {
      if (other.target == target) bad_bundle("the bundle has two entries for " + std::string(target));
    }
    bundle.slices.push_back({target, entry.content, {}});
  }
  if (host && starts_with(host->content, kHostMagic)) read_host_entry(host->content, bundle);
  return bundle;
}

}  // namespace torchext
