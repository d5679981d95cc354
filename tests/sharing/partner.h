// Starts partner.c, and gives it orders.
#pragma once

#include <gtest/gtest.h>
#include <spawn.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <bit>
#include <csignal>
#include <filesystem>
#include <string>
#include <utility>

#include "sharing/orders.h"
#include "warmalloc/sharing.h"

namespace warmalloc::sharing_test {

inline long descriptors_of(pid_t process) {
  return std::distance(std::filesystem::directory_iterator("/proc/" + std::to_string(process) + "/fd"), {});
}

enum class Ending { exit, kill };

class Partner {
 public:
  Partner() {
    std::array<int, 2> ends{};
    EXPECT_EQ(socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, ends.data()), 0);
    posix_spawn_file_actions_t actions;
    posix_spawn_file_actions_init(&actions);
    posix_spawn_file_actions_adddup2(&actions, ends[1], STDIN_FILENO);
    std::string program = PARTNER_PROGRAM;
    const std::array<char*, 2> arguments{program.data(), nullptr};
    EXPECT_EQ(posix_spawn(&pid_, program.c_str(), &actions, nullptr, arguments.data(), environ), 0);
    posix_spawn_file_actions_destroy(&actions);
    ::close(ends[1]);
    line_ = ends[0];
  }
  Partner(const Partner&) = delete;
  Partner& operator=(const Partner&) = delete;
  ~Partner() {
    end(Ending::exit);
    ::close(line_);
  }

  void end(Ending how) {
    if (pid_ <= 0) return;
    order last{};
    last.verb = EXIT_NOW;
    if (how == Ending::kill) kill(pid_, SIGKILL);
    if (how == Ending::exit) send(line_, &last, sizeof last, MSG_NOSIGNAL);
    int status = 0;
    waitpid(std::exchange(pid_, 0), &status, 0);
    EXPECT_EQ(status, how == Ending::kill ? SIGKILL : 0);
  }

  order ask(verb what, int value = 0, char* pointer = nullptr, std::size_t size = 0,
            const SharedHandle& handle = {}) const {
    order sent{what, pointer, size, value, -1, std::bit_cast<warmalloc_shared_handle>(handle), {}};
    send(line_, &sent, sizeof sent, MSG_NOSIGNAL);
    EXPECT_EQ(recv(line_, &sent, sizeof sent, 0), static_cast<ssize_t>(sizeof sent));
    return sent;
  }

  static order succeeded(const order& result) {
    EXPECT_EQ(result.status, 0) << result.error;
    return result;
  }

  SharedHandle make(std::size_t size, int value) const {
    return std::bit_cast<SharedHandle>(succeeded(ask(MAKE_AND_SHARE, value, nullptr, size)).handle);
  }
  order try_open(const SharedHandle& handle) const { return ask(OPEN_HANDLE, 0, nullptr, 0, handle); }
  char* open(const SharedHandle& handle) const { return succeeded(try_open(handle)).pointer; }
  void close(char* pointer) const { succeeded(ask(CLOSE_BLOCK, 0, pointer)); }
  int read(char* pointer) const { return succeeded(ask(READ_BYTE, 0, pointer)).value; }
  void write(char* pointer, int value) const { succeeded(ask(WRITE_BYTE, value, pointer)); }
  long descriptors() const { return descriptors_of(pid_); }
  void stop() const {
    kill(pid_, SIGSTOP);
    waitpid(pid_, nullptr, WUNTRACED);
  }
  void resume() const { kill(pid_, SIGCONT); }

 private:
  pid_t pid_ = 0;
  int line_ = -1;
};

}  // namespace warmalloc::sharing_test
