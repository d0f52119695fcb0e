#ifndef SHARD8_TESTS_SUPPORT_MUTATE_H_
#define SHARD8_TESTS_SUPPORT_MUTATE_H_

#include <cstdint>
#include <random>
#include <string>
#include <string_view>
#include <vector>

namespace shard8::testing {

// `text` after a few random edits of the kinds that trouble a parser of JSON.
inline std::string Mutate(std::string text, uint64_t seed) {
  std::mt19937_64 random(seed);
  const std::vector<std::string_view> tokens = {"-",
                                                "0",
                                                "9",
                                                "4611686018427387904",
                                                "99999999999999999999",
                                                "1e400",
                                                ".5",
                                                "null",
                                                "[",
                                                "]",
                                                "{",
                                                "}",
                                                "\"",
                                                "\\",
                                                ",",
                                                ":",
                                                "\\u0000",
                                                "../",
                                                "\xFF"};
  for (uint64_t edits = 1 + random() % 3; edits > 0 && !text.empty(); --edits) {
    const size_t at = random() % text.size();
    const size_t digit = text.find_first_of("0123456789", at);
    const uint64_t kind = random() % 8;
    if (kind == 0) {
      text[at] = static_cast<char>(text[at] ^ (1 << random() % 8));
    } else if (kind == 1) {
      text.erase(at, 1 + random() % 16);
    } else if (kind == 2) {
      text.insert(at, text.substr(random() % text.size(), random() % 32));
    } else if (kind == 3 || digit == std::string::npos) {
      text.insert(at, tokens[random() % tokens.size()]);
    } else {
      // Most edits keep the syntax, to reach the checks behind it.
      text.replace(digit, 1,
                   kind == 4 ? std::string(tokens[random() % 8]) : std::to_string(random() % 10));
    }
  }
  return text;
}

}  // namespace shard8::testing

#endif  // SHARD8_TESTS_SUPPORT_MUTATE_H_
