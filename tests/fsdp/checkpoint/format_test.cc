#include <cstdint>
#include <filesystem>
#include <string>

#include "absl/crc/crc32c.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_replace.h"
#include "catch2/catch_test_macros.hpp"
#include "fsdp/checkpoint/reader.h"
#include "io/safetensors.h"
#include "tests/support/files.h"
#include "tests/support/mutate.h"

namespace shard8::testing {
namespace {

namespace fs = std::filesystem;

const fs::path& Fixture() {
  static const fs::path kPath = "tests/fsdp/checkpoint/format_1/step-00000001";
  return kPath;
}

std::string Length(uint64_t bytes) { return {reinterpret_cast<const char*>(&bytes), 8}; }

std::string Safetensors(std::string_view header, std::string_view data) {
  return absl::StrCat(Length(header.size()), header, data);
}

absl::StatusOr<io::SafetensorsHeader> HeaderOf(const std::string& path) {
  return io::ReadSafetensorsHeader(*Must(io::InputFile::Open(path)));
}

TEST_CASE("A laid-out header reads back, with each tensor aligned to its elements") {
  io::SafetensorsHeader header = {.tensors = {{"a", {"U8", {3}}},
                                              {"b \"é\"", {"BF16", {1, 3}}},
                                              {"c", {"F64", {}}},
                                              {"d", {"F32", {0}}}},
                                  .metadata = {{"[[[", "]"}}};
  const TempFolder folder;
  const std::string start = Must(io::LayOutSafetensors(header));
  const auto file = Must(io::InputFile::Open(folder.Write("t", start + std::string(17, 'x'))));
  decltype(header.metadata) metadata;
  const auto read = Must(io::ReadSafetensorsHeader(
      *file, [&](std::string_view key, std::string_view value) { metadata.emplace(key, value); }));
  CHECK(metadata == header.metadata);
  for (const auto& [name, tensor] : header.tensors) {
    CHECK(read.tensors.at(name).begin == tensor.begin);
    CHECK(read.tensors.at(name).shape == tensor.shape);
    CHECK(tensor.begin % io::WidthOf(tensor.dtype) == 0);
  }
}

TEST_CASE("A safetensors file that breaks the format is refused with its name and the cause") {
  const TempFolder folder;
  const auto refused = [&](std::string_view file, std::string_view reason) {
    const std::string path = folder.Write("mes poids é.safetensors", file);
    ExpectError(HeaderOf(path).status(), {path, reason});
  };
  const auto tensor = [](std::string_view name, std::string_view dtype, std::string_view shape,
                         std::string_view offsets) {
    return absl::StrFormat(R"("%s": {"dtype": "%s", "shape": [%s], "data_offsets": [%s]})", name,
                           dtype, shape, offsets);
  };
  const auto file = [](const std::string& entries) {
    return Safetensors("{" + entries + "}", "12345678");
  };
  refused("", "cut short");
  refused(Length(99) + "{}", "cut short within its header");
  refused("version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 9\n", "Git LFS pointer");
  refused(Safetensors("{\"w\": ", ""), "not valid JSON");
  refused(Safetensors("[]", ""), "not a JSON object");
  refused(file("\"w\": " + std::string(1'000'000, '[')), "nested more than 32");
  refused(file("\"w\": 3"), "\"w\" lacks a valid");
  refused(file(tensor("w", "F32", "-2", "0, 8")), "lacks a valid");
  refused(file(tensor("w", "F32", "2", "0, 8, 8")), "lacks a valid");
  refused(file(tensor("w", "F33", "2", "0, 8")), "unknown type \"F33\"");
  refused(file(tensor("w", "F32", "2", "0, 4")), "4 bytes instead of 8");
  refused(file(tensor("w", "F32", "2", "8, 0")), "-8 bytes");
  refused(file(tensor("w", "F32", "4294967296, 4294967296", "0, 0")), "impossibly large");
  refused(file(tensor("w", "F32", "3", "0, 12")), "may be cut short");
  refused(file(tensor("w", "F32", "1", "4, 8")), "follows a gap");
  refused(file(tensor("w", "F32", "1", "0, 4")), "4 bytes that belong to no tensor");
  refused(file(tensor("v", "F32", "2", "0, 8") + "," + tensor("w", "F32", "1", "4, 8")),
          "overlaps");

  const std::string sparse = folder.Write("large", Length(100'000'001));
  fs::resize_file(sparse, 100'000'009);
  ExpectError(HeaderOf(sparse).status(), {sparse, "limit of 100 MB"});
}

TEST_CASE("A reader touches only the files and chunks that it needs") {
  const TempFolder folder;
  constexpr int64_t kCount = 2 * fsdp::kChunkBytes + 5;
  std::string bytes(2 * kCount, '\0');
  for (size_t i = 0; i < bytes.size(); ++i) bytes[i] = static_cast<char>(i % 251);
  for (const int rank : {0, 1}) {
    Must(fsdp::WriteRankFile(folder.path() / fsdp::RankFileName(rank),
                             {{"t", {"U8", {2, kCount}, rank * kCount, kCount}}},
                             [&](const std::string&, int64_t begin, int64_t count) {
                               return std::string_view{bytes}.substr(rank * kCount + begin, count);
                             }));
  }
  folder.Write("manifest.json",
               Must(fsdp::ManifestText(Must(fsdp::ManifestOfFiles(folder.path(), 1, 2)))));
  const auto read = [&](int64_t offset, int64_t count) {
    std::string result;
    const absl::Status status = Must(fsdp::CheckpointReader::Open(folder.path()))
                                    .Read("t", {}, offset, count, [&](std::string_view part) {
                                      result += part;
                                      return absl::OkStatus();
                                    });
    Expect(!status.ok() || result == bytes.substr(offset, count));
    return status;
  };
  Must(read(7, 2 * kCount - 9));
  fs::remove(folder.path() / fsdp::RankFileName(0));
  std::string last = ReadFile(folder.path() / fsdp::RankFileName(1));
  last.back() ^= 1;
  folder.Write(fsdp::RankFileName(1), last);
  Must(read(kCount, kCount - 5));
  ExpectError(read(kCount, kCount - 4), {"rank-00001.safetensors", "checksum"});
  ExpectError(read(kCount - 1, 2), {"rank-00000.safetensors is missing"});
}

// The fixture's manifest without its checksum, and the same with a fitting one.
std::string ManifestBody() {
  const std::string text = ReadFile(Fixture() / "manifest.json");
  return text.substr(0, text.rfind(",\"crc32c\""));
}

std::string Sealed(std::string_view body) {
  return absl::StrFormat("%s,\"crc32c\":\"%08x\"}\n", body,
                         static_cast<uint32_t>(absl::ComputeCrc32c(body)));
}

// All tensors of the checkpoint, joined.
absl::StatusOr<std::string> ReadAll(const fs::path& folder) {
  absl::StatusOr<fsdp::CheckpointReader> reader = fsdp::CheckpointReader::Open(folder);
  if (!reader.ok()) return reader.status();
  std::string all;
  for (const auto& [key, tensor] : reader->manifest().tensors) {
    const absl::StatusOr<std::string> bytes = reader->ReadWhole(key, tensor.dtype);
    if (!bytes.ok()) return bytes.status();
    Expect(std::ssize(*bytes) == io::BytesOf(tensor.dtype, tensor.shape));
    all += *bytes;
  }
  return all;
}

void CopyFixture(const TempFolder& to) {
  for (const auto& entry : fs::directory_iterator(Fixture())) {
    to.Write(entry.path().filename().string(), ReadFile(entry.path()));
  }
}

TEST_CASE("An inconsistent manifest is refused with its name and the cause") {
  const TempFolder folder;
  CopyFixture(folder);
  const auto refused = [&](std::string_view text, std::string_view reason) {
    folder.Write("manifest.json", text);
    ExpectError(ReadAll(folder.path()).status(), {folder.path().string(), reason});
  };
  const auto with = [](std::string_view old, std::string_view replacement) {
    return Sealed(absl::StrReplaceAll(ManifestBody(), {{old, replacement}}));
  };
  refused(ManifestBody(), "not valid JSON");
  refused(ManifestBody() + "}", "does not match its checksum");
  refused("version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer");
  refused(with("\"step\":1", "\"step\":-1"), "lacks a valid");
  refused(with("\"step\":1", "\"step\":" + std::string(1'000'000, '[')), "nested");
  refused(with("\"bytes\":", "\"bytes\":1"), "does not match its size");
  for (const char* slices : {"[]", "[[0,5,0]]", "[[0,7,0]]", "[[0,2,0],[3,3,0]]", "[[0,6,2]]"}) {
    refused(with("[[0,6,0]]", slices), "do not make up the tensor");
  }
  refused(with("[[0,6,0]]", "[[0,6,1]]"), "rank-00001.safetensors lacks the slice");
  fs::resize_file(folder.path() / "manifest.json", (256 << 20) + 1);
  ExpectError(ReadAll(folder.path()).status(), {"manifest.json", "the limit is"});
}

TEST_CASE("A mutated checkpoint is refused, or gives the values that were saved") {
  const std::string saved = Must(ReadAll(Fixture()));
  const TempFolder folder;
  for (const char* name : {"manifest.json", "rank-00000.safetensors"}) {
    CopyFixture(folder);
    const std::string original = ReadFile(Fixture() / name);
    for (int round = 0; round < 200; ++round) {
      folder.Write(name, Mutate(original, round));
      CHECK(ReadAll(folder.path()).value_or(saved) == saved);
    }
  }
}

// With fitting checksums and lengths, so that the checks behind those get to see the edits.
TEST_CASE("Mutated manifests and headers never lead a read astray") {
  const TempFolder folder;
  CopyFixture(folder);
  int accepted = 0;
  for (int round = 0; round < 400; ++round) {
    folder.Write("manifest.json", Sealed(Mutate(ManifestBody(), round)));
    accepted += ReadAll(folder.path()).ok() ? 1 : 0;
  }
  CHECK((accepted > 0 && accepted < 200));

  const std::string original = ReadFile(Fixture() / "rank-00001.safetensors");
  const size_t end =
      8 + static_cast<uint8_t>(original[0]) + 256 * static_cast<uint8_t>(original[1]);
  accepted = 0;
  for (int round = 0; round < 1000; ++round) {
    const std::string header = Mutate(original.substr(8, end - 8), round);
    const auto file =
        fsdp::RankFile::Open(folder.Write("t", Safetensors(header, original.substr(end))));
    if (!file.ok()) continue;
    ++accepted;
    for (const auto& [key, entry] : file->entries) {
      const auto& [dtype, shape, offset, count, cut] = entry.slice;
      fsdp::RankFile::Chunk chunk;
      CHECK(entry.begin + count * io::WidthOf(dtype) <= file->bytes);
      CHECK((offset + count) * io::WidthOf(dtype) <= io::BytesOf(dtype, shape));
      const absl::Status status =
          file->Read(key, offset, count, chunk, [](std::string_view) { return absl::OkStatus(); });
      if (!status.ok()) ExpectError(status, {"checksum"});
    }
  }
  CHECK((accepted > 0 && accepted < 500));
}

}  // namespace
}  // namespace shard8::testing
