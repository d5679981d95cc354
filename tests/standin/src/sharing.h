// What processes have in common: the bytes behind physical handles and, if asked for, the card.
// Both are kept with locks on open file descriptions, which the kernel drops however a process ends.
#pragma once

#include <sys/types.h>

#include <memory>

#include "hardware.h"

namespace nullgpu {

// Owns a descriptor. A byte counts as held while any description has locked it.
class File {
 public:
  explicit File(int descriptor) : descriptor_(descriptor) {}
  File(const File&) = delete;
  File& operator=(const File&) = delete;
  ~File();

  int descriptor() const { return descriptor_; }
  void hold(off_t offset, off_t size) const;
  void let_go(off_t offset, off_t size) const;
  // Does not count what only this description holds.
  off_t held_by_others(off_t offset, off_t size) const;

 private:
  int descriptor_;
};

// One device's memory as every process with the same NULLGPU_CARD sees it: a byte in use is a held byte of a file.
class Card {
 public:
  // Null without that variable.
  static Card* of(int device);
  Card(const char* folder, int device);

  // Keeps other processes from taking memory, from a look at used() to the charge.
  void lock() const;
  void unlock() const;
  std::size_t used() const;
  void add_private(std::ptrdiff_t bytes);
  // Turns private bytes into a range that other processes can hold too.
  off_t share(std::size_t bytes);
  const File& file() const { return file_; }

 private:
  off_t new_range(std::size_t bytes) const;

  File file_;
  File onlooker_;  // Holds nothing, and so sees all.
  off_t private_offset_;
  off_t private_bytes_ = 0;
};

// The memory behind a physical handle: a range of its creator's sparse file, so contents follow it to any address.
class Storage {
 public:
  // Both give null on failure. Memory that this process has already is the same object.
  static std::shared_ptr<Storage> create(std::size_t size, int device);
  static std::shared_ptr<Storage> open(int descriptor);

  // What an exported descriptor is positioned at.
  struct Label {
    std::uint64_t magic;
    std::size_t size;
    int device;
    off_t card_offset;  // 0 if it is on no shared card.
  };

  Storage(std::shared_ptr<File> file, off_t offset, const Label& label, bool is_own);
  Storage(const Storage&) = delete;
  Storage& operator=(const Storage&) = delete;
  ~Storage();

  std::size_t size() const { return label_.size; }
  int device() const { return label_.device; }
  bool is_own() const { return is_own_; }
  bool is_shared() const { return label_.magic != 0; }
  bool map_at(Address address) const;
  // A new descriptor, which keeps the contents for as long as it is open anywhere. Negative on failure.
  static int share(const std::shared_ptr<Storage>& storage);
  // Another way to shared storage, which takes no descriptor but works only while its creator lives.
  struct Locator {
    pid_t process;
    int descriptor;
    off_t offset;
  };
  Locator locator() const;
  static std::shared_ptr<Storage> open(const Locator& locator);

 private:
  Card* card() const { return label_.card_offset != 0 ? Card::of(label_.device) : nullptr; }

  std::shared_ptr<File> file_;
  off_t offset_;  // Of the label. The contents start one page later.
  Label label_;
  bool is_own_;
};

}  // namespace nullgpu
