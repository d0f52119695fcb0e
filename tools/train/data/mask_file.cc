#include "tools/train/data/mask_file.h"

#include <filesystem>

#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "io/input_file.h"

namespace shard8::train {
namespace {

constexpr int32_t kMagic = 20261231;
constexpr int32_t kVersion = 1;

struct MaskHeader {
  int32_t magic;
  int32_t version;
  int32_t tokens;
  int32_t conversations;
};

template <typename... Parts>
absl::Status Invalid(const std::string& path, const Parts&... problem) {
  return absl::InvalidArgumentError(absl::StrCat(path, problem..., "; tokenize the data again"));
}

}  // namespace

std::string MaskFile::PathFor(const TokenShard& shard) {
  return std::filesystem::path(shard.path()).replace_extension(".mask");
}

absl::StatusOr<MaskFile> MaskFile::Open(const TokenShard& shard, std::vector<int64_t>& ends) {
  const std::string path = PathFor(shard);
  ABSL_ASSIGN_OR_RETURN(const auto file, io::InputFile::Open(path));
  MaskHeader header = {};
  if (file->size() >= int64_t{sizeof(header)}) {
    ABSL_RETURN_IF_ERROR(file->Read(0, sizeof(header), &header));
  }
  if (header.magic != kMagic) return Invalid(path, " is not a mask of conversations");
  if (header.version != kVersion) return Invalid(path, " has the unknown version ", header.version);
  if (header.tokens != shard.tokens()) {
    return Invalid(path, " is for ", header.tokens, " tokens, but its shard has ", shard.tokens());
  }
  MaskFile mask;
  mask.mask_offset_ = int64_t{sizeof(header)} + int64_t{sizeof(int32_t)} * header.conversations;
  if (header.conversations < 1 || file->size() != mask.mask_offset_ + header.tokens) {
    return Invalid(path, " has ", file->size(), " bytes, which does not fit its header");
  }
  std::vector<int32_t> own(header.conversations);
  ABSL_RETURN_IF_ERROR(file->Read(sizeof(header), sizeof(int32_t) * own.size(), own.data()));
  const int64_t start = ends.empty() ? 0 : ends.back();
  int32_t previous = 0;
  for (const int32_t end : own) {
    if (end <= previous || own.back() != header.tokens) {
      return Invalid(path, " has ends of conversations that do not rise to its last token");
    }
    ends.push_back(start + (previous = end));
  }
  ABSL_ASSIGN_OR_RETURN(mask.file_, MappedFile::Open(path, file->size()));
  return mask;
}

absl::StatusOr<std::string_view> MaskFile::Read(int64_t first, int64_t count) const {
  ABSL_ASSIGN_OR_RETURN(const char* bytes, file_.At(mask_offset_ + first, count));
  const std::string_view mask(bytes, count);
  if (mask.find_first_not_of({"\0\1", 2}) == std::string_view::npos) return mask;
  return Invalid(file_.path(), " has a byte that is neither 0 nor 1");
}

}  // namespace shard8::train
