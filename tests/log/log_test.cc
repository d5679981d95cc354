// The hook that sends the log to the host's logger.
#include "support/log.h"

#include <gtest/gtest.h>
#include <sys/wait.h>
#include <unistd.h>

#include <future>
#include <stdexcept>
#include <string>

#include "warmalloc/c_api.h"
#include "warmalloc/log.h"

namespace warmalloc {
namespace {

class LogHandlers : public testing::Test {
 protected:
  void TearDown() override { set_log_handler(nullptr); }

  // Gives what reached standard error.
  static std::string write(LogLevel level) {
    testing::internal::CaptureStderr();
    internal::Log(LogLevel::warning).write(level, "%d pages", 3);
    return testing::internal::GetCapturedStderr();
  }

  std::string seen_;
};

TEST_F(LogHandlers, TakeTheMessagesThatPassTheLevel) {
  set_log_handler([&](LogLevel level, const char* text) { seen_ += std::to_string(static_cast<int>(level)) + text; });
  EXPECT_EQ(write(LogLevel::warning) + write(LogLevel::info), "");
  EXPECT_EQ(seen_, "23 pages");
}

TEST_F(LogHandlers, WorkFromCUntilTheyAreRemoved) {
  const warmalloc_log_handler keep_errors = [](int level, const char* text, void* context) {
    if (level == WARMALLOC_LOG_ERROR) *static_cast<std::string*>(context) += text;
  };
  warmalloc_set_log_handler(keep_errors, &seen_);
  EXPECT_EQ(write(LogLevel::error), "");
  warmalloc_set_log_handler(nullptr, nullptr);
  EXPECT_EQ(write(LogLevel::error), "warmalloc: error: 3 pages\n");
  EXPECT_EQ(seen_, "3 pages");
}

TEST_F(LogHandlers, LoseNoMessageByThrowing) {
  set_log_handler([](LogLevel, const char*) { throw std::runtime_error("the disk is full"); });
  EXPECT_EQ(write(LogLevel::warning), "warmalloc: warning: 3 pages\n");
}

TEST_F(LogHandlers, DoNotHoldUpAChildForkedDuringACall) {
  std::promise<void> entered;
  std::promise<void> forked;
  set_log_handler([&](LogLevel, const char*) {
    entered.set_value();
    forked.get_future().wait();
  });
  auto writer = std::async(std::launch::async, [] { internal::Log(LogLevel::error).write(LogLevel::error, "slow"); });
  entered.get_future().wait();
  const pid_t child = fork();
  if (child == 0) {
    alarm(30);
    set_log_handler(nullptr);
    _exit(0);
  }
  forked.set_value();
  int status = -1;
  waitpid(child, &status, 0);
  EXPECT_EQ(status, 0);
}

}  // namespace
}  // namespace warmalloc
