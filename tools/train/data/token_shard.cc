#include "tools/train/data/token_shard.h"

#include <algorithm>
#include <array>
#include <bit>
#include <utility>

#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "io/input_file.h"

namespace shard8::train {
namespace {

static_assert(std::endian::native == std::endian::little);

struct Kind {
  int32_t magic;
  int32_t version;
  int token_bytes;
};
constexpr std::array kKinds = {Kind{20240520, 1, 2}, Kind{20240801, 7, 4}};

struct Header {
  // What `start` lacks reads as zeros.
  static Header From(std::string_view start) {
    Header header = {};
    start.copy(reinterpret_cast<char*>(&header), sizeof(header));
    return header;
  }

  const Kind* kind() const {
    const auto* found = std::ranges::find(kKinds, magic, &Kind::magic);
    return found == kKinds.end() ? nullptr : found;
  }
  bool ends_in_zeros() const { return reserved == decltype(reserved){}; }

  int32_t magic;
  int32_t version;
  int32_t tokens;
  std::array<int32_t, 253> reserved;
};
static_assert(sizeof(Header) == TokenShard::kHeaderBytes);

absl::Status Check(const std::string& path, const Header& header, int64_t file_bytes) {
  const auto invalid = [&](const auto&... parts) {
    return absl::InvalidArgumentError(absl::StrCat(path, parts...));
  };
  const Kind* kind = header.kind();
  if (kind == nullptr && std::cmp_greater_equal(file_bytes, sizeof(header.magic))) {
    return invalid(" is not an llm.c token shard: its magic number is ", header.magic, ", not ",
                   kKinds[0].magic, " or ", kKinds[1].magic);
  }
  if (kind == nullptr || file_bytes < TokenShard::kHeaderBytes) {
    return invalid(" is cut short: it has ", file_bytes,
                   " bytes, and a token shard's header takes ", TokenShard::kHeaderBytes);
  }
  if (header.version != kind->version) {
    return invalid(" has version ", header.version, ", but the magic number ", kind->magic,
                   " goes with version ", kind->version);
  }
  if (header.tokens < 0) return invalid(" has a negative token count, ", header.tokens);
  if (!header.ends_in_zeros()) return invalid(" has a header that does not end in zeros");
  const int64_t expected = TokenShard::kHeaderBytes + int64_t{header.tokens} * kind->token_bytes;
  if (file_bytes == expected) return absl::OkStatus();
  return invalid(file_bytes < expected ? " is cut short" : " is too long", ": it has ", file_bytes,
                 " bytes, but the ", header.tokens, " tokens in its header make ", expected);
}

}  // namespace

bool TokenShard::IsMeant(std::string_view path, std::string_view start) {
  const Header header = Header::From(start);
  return path.ends_with(".bin") || header.kind() != nullptr ||
         (std::ssize(start) >= kHeaderBytes && header.tokens != 0 && header.ends_in_zeros());
}

absl::StatusOr<TokenShard> TokenShard::Open(const std::string& path) {
  ABSL_ASSIGN_OR_RETURN(const auto file, io::InputFile::Open(path));
  std::string start(std::min(file->size(), kHeaderBytes), '\0');
  ABSL_RETURN_IF_ERROR(file->Read(0, std::ssize(start), start.data()));
  ABSL_RETURN_IF_ERROR(io::RefuseLfsPointer(path, start));
  const Header header = Header::From(start);
  ABSL_RETURN_IF_ERROR(Check(path, header, file->size()));
  TokenShard shard;
  shard.tokens_ = header.tokens;
  shard.token_bytes_ = header.kind()->token_bytes;
  ABSL_ASSIGN_OR_RETURN(shard.file_, MappedFile::Open(path, file->size()));
  return shard;
}

absl::Status TokenShard::Read(int64_t first, absl::Span<uint32_t> to) const {
  const int64_t count = std::ssize(to);
  if (first < 0 || first > tokens_ - count) {
    return absl::OutOfRangeError(absl::StrCat(path(), " has no ", count, " tokens from ", first));
  }
  ABSL_ASSIGN_OR_RETURN(const char* from,
                        file_.At(kHeaderBytes + first * token_bytes_, count * token_bytes_));
  if (token_bytes_ == sizeof(uint16_t)) {
    std::copy_n(reinterpret_cast<const uint16_t*>(from), count, to.data());
  } else {
    std::copy_n(reinterpret_cast<const uint32_t*>(from), count, to.data());
  }
  return absl::OkStatus();
}

}  // namespace shard8::train
