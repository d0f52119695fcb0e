// What a checkpoint holds of its run beside the tensors, and how a later job compares with that.

#ifndef SHARD8_TOOLS_TRAIN_LOOP_SAVED_STATE_H_
#define SHARD8_TOOLS_TRAIN_LOOP_SAVED_STATE_H_

#include <cstdint>
#include <filesystem>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/status.h"
#include "nlohmann/json.hpp"
#include "tools/train/job/job.h"
#include "tools/train/loop/health.h"

namespace shard8::train {

// `record` is the text of run.json.
std::string StateText(const Job& job, int64_t sequences, double elapsed_s, const Health& health,
                      const std::string& record);
// What a state has as its "settings".
nlohmann::json SettingsOf(const Job& job);
// The run.json that a state carries, or null. `out` is the run's folder.
nlohmann::json RecordOf(const nlohmann::json& state, const std::filesystem::path& out);

// These refuse a job that cannot go on from it. `source` names the checkpoint.
absl::Status CheckSameModel(const nlohmann::json& saved, const models::LlamaConfig& config,
                            std::string_view source);
absl::Status CheckSameLora(const nlohmann::json& state, const Job& job, std::string_view source);
absl::Status CheckDataIsGiven(const nlohmann::json& record, const Options& options,
                              std::string_view source);
absl::Status CheckKeepsAsMany(const nlohmann::json& record, const Options& options);
// Adds to the error of a load, if the job may have forgotten its LoRA flags.
absl::Status WithLoraAdvice(absl::Status refusal, const Job& job, const std::filesystem::path& out);

// These tell the user of differences with which it can.
void NoteChanges(const nlohmann::json& saved, const Job& job, std::vector<std::string>& notes);
void NoteForgottenFlags(const nlohmann::json& record, const Options& options,
                        std::vector<std::string>& notes);

}  // namespace shard8::train

#endif  // SHARD8_TOOLS_TRAIN_LOOP_SAVED_STATE_H_
