// Prints results as they come: as tables for people, or as one JSON object on each line.
#pragma once

#include <vector>

#include "checks.h"
#include "costs.h"
#include "prices.h"

namespace warmalloc::selftest {

class Printer {
 public:
  explicit Printer(bool json) : json_(json) {}

  void gpu(const DeviceInfo& info, bool is_standin) const;
  void check(const char* group, const char* name, const Outcome& outcome);
  void call_costs(const std::vector<Cost>& costs) const;
  void allocator_costs(const std::vector<Cost>& costs) const;
  void price(const MeasuredPrice& price) const;
  void tally() const;

  int passed() const { return passed_; }
  int failed() const { return failed_; }

 private:
  bool json_;
  int passed_ = 0;
  int failed_ = 0;
  int skipped_ = 0;
};

}  // namespace warmalloc::selftest
