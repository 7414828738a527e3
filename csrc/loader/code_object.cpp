#include "code_object.h"

#include <algorithm>

namespace torchext {
namespace {

constexpr const char* kHeader = "the code object's header";
constexpr uint64_t kMachineAmdgpu = 224;
constexpr uint64_t kProgramHeaderSize = 56;
constexpr uint64_t kSectionHeaderSize = 64;
constexpr uint64_t kSectionNoBits = 8;
constexpr uint64_t kSectionDynamicSymbols = 11;
constexpr uint64_t kSymbolSize = 24;
constexpr size_t kMaxUndefined = 8;
constexpr uint64_t kNoteAmdgpuMetadata = 32;

// The rows of the table whose offset and (row size, row count) lie at these places in the ELF header.
std::vector<Bytes> read_table(Bytes code, unsigned offset_at, unsigned size_at, uint64_t row_size, const char* what) {
  uint64_t count = little_endian(code, size_at + 2, 2, kHeader);
  if (count && little_endian(code, size_at, 2, kHeader) != row_size) bad_bundle(std::string(what) + " is damaged");
  Bytes table = range(code, little_endian(code, offset_at, 8, kHeader), count * row_size, what);
  std::vector<Bytes> rows;
  for (uint64_t i = 0; i < count; ++i) rows.push_back(table.substr(i * row_size, row_size));
  return rows;
}

Bytes section_content(Bytes code, Bytes row) {
  constexpr const char* what = "a section of the code object";
  if (little_endian(row, 4, 4, what) == kSectionNoBits) return {};
  return range(code, little_endian(row, 24, 8, what), little_endian(row, 32, 8, what), what);
}

Bytes string_at(Bytes strings, uint64_t offset) {
  range(strings, offset, 1, "a name in the code object");
  Bytes rest = strings.substr(offset, 256);
  return next_field(rest, '\0');
}

std::vector<Bytes> find_undefined(Bytes symbols, Bytes names) {
  constexpr const char* what = "a symbol of the code object";
  std::vector<Bytes> undefined;
  // The first symbol is a placeholder.
  for (uint64_t at = kSymbolSize; at < symbols.size() && undefined.size() < kMaxUndefined; at += kSymbolSize) {
    Bytes symbol = range(symbols, at, kSymbolSize, what);
    Bytes name = string_at(names, little_endian(symbol, 0, 4, what));
    if (little_endian(symbol, 6, 2, what) == 0) undefined.push_back(name);
  }
  return undefined;
}

Bytes find_metadata(Bytes section) {
  Cursor notes(section, "a note of the code object");
  auto padded = [&](uint64_t size) {
    Bytes field = notes.take(size);
    notes.take(std::min<uint64_t>(-size % 4, notes.remaining()));
    return field;
  };
  while (notes.remaining()) {
    uint64_t owner_size = notes.little(4);
    uint64_t content_size = notes.little(4);
    uint64_t type = notes.little(4);
    Bytes owner = padded(owner_size);
    Bytes content = padded(content_size);
    if (type == kNoteAmdgpuMetadata && starts_with(owner, "AMDGPU")) return content;
  }
  return {};
}

}  // namespace

CodeObject read_code_object(Bytes code) {
  // The magic number, then 64 bits and little-endian.
  if (!starts_with(code, "\177ELF\2\1") || little_endian(code, 18, 2, kHeader) != kMachineAmdgpu) {
    bad_bundle("the code is not an ELF file for an AMD GPU");
  }
  CodeObject object;
  object.abi_version = little_endian(code, 8, 1, kHeader);
  object.flags = little_endian(code, 48, 4, kHeader);

  for (Bytes row : read_table(code, 32, 54, kProgramHeaderSize, "the code object's program table")) {
    constexpr const char* what = "a segment of the code object";
    range(code, little_endian(row, 8, 8, what), little_endian(row, 32, 8, what), what);
  }

  constexpr const char* table = "the code object's section table";
  const std::vector<Bytes> sections = read_table(code, 40, 58, kSectionHeaderSize, table);
  auto section = [&](uint64_t index) {
    if (index >= sections.size()) bad_bundle(std::string(table) + " is damaged");
    return section_content(code, sections[index]);
  };
  Bytes names = section(little_endian(code, 62, 2, kHeader));
  Bytes notes, symbols, symbol_names;
  for (Bytes row : sections) {
    Bytes content = section_content(code, row);
    Bytes name = string_at(names, little_endian(row, 0, 4, table));
    if (name == ".text") object.text = content;
    if (name == ".comment") object.comment = content;
    if (name == ".note") notes = content;
    if (little_endian(row, 4, 4, table) == kSectionDynamicSymbols) {
      symbols = content;
      symbol_names = section(little_endian(row, 40, 4, table));
    }
  }
  object.undefined = find_undefined(symbols, symbol_names);
  object.metadata = find_metadata(notes);
  if (object.metadata.empty()) bad_bundle("the code object has no AMDGPU metadata");
  return object;
}

}  // namespace torchext
