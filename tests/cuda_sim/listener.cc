// Gives each run of a test its own order of streams, and fails the binary on a fault that no test
// claimed.

#include <cstdint>
#include <cstdlib>
#include <iostream>

#include "catch2/catch_test_case_info.hpp"
#include "catch2/reporters/catch_reporter_event_listener.hpp"
#include "catch2/reporters/catch_reporter_registrars.hpp"
#include "tests/cuda_sim/sim.h"

namespace {

class SimulatorListener final : public Catch::EventListenerBase {
 public:
  using EventListenerBase::EventListenerBase;

  void testCasePartialStarting(const Catch::TestCaseInfo& test, uint64_t part) override {
    const char* seed = std::getenv("SHARD8_SIM_SEED");
    shard8::sim::Reset((seed == nullptr ? 0 : std::strtoul(seed, nullptr, 10) * 7919) +
                       test.lineInfo.line * 1000 + part);
  }

  void testCasePartialEnded(const Catch::TestCaseStats& test, uint64_t /*part*/) override {
    for (const std::string& fault : shard8::sim::TakeFaults()) {
      std::cerr << test.testInfo->name << ": the simulated GPU found a fault: " << fault << '\n';
      std::_Exit(EXIT_FAILURE);
    }
  }
};

}  // namespace

CATCH_REGISTER_LISTENER(SimulatorListener)
