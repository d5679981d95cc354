#include "sharing.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>

#include <algorithm>
#include <cerrno>
#include <cstdio>
#include <cstdlib>
#include <limits>
#include <map>
#include <string>

#include "ranges.h"

namespace nullgpu {
namespace {

constexpr std::uint64_t kMagic = 0x7570'676c'6c75'6e01;

struct flock lock_on(short type, off_t offset, off_t size) {
  struct flock lock {};
  lock.l_type = type;
  lock.l_start = offset;
  lock.l_len = size;
  return lock;
}

void set_lock(int descriptor, short type, off_t offset, off_t size) {
  struct flock lock = lock_on(type, offset, size);
  if (size != 0) fcntl(descriptor, F_OFD_SETLK, &lock);
}

// Unlike dup, gives a description with a position and locks of its own.
int reopen(int descriptor, int flags) {
  return open(("/proc/self/fd/" + std::to_string(descriptor)).c_str(), O_RDWR | flags);
}

int open_card(const char* folder, int device) {
  const std::string path = std::string(folder) + "/gpu" + std::to_string(device);
  const int descriptor = open(path.c_str(), O_RDWR | O_CREAT | O_CLOEXEC, 0600);
  if (descriptor >= 0) return descriptor;
  std::perror(("nullgpu: NULLGPU_CARD: " + path).c_str());
  _exit(2);
}

ino_t inode_of(int descriptor) {
  struct stat status {};
  fstat(descriptor, &status);
  return status.st_ino;
}

// Never destroyed, like the machine. One descriptor serves all that a process has of one creator's memory.
struct Known {
  std::shared_ptr<File> own_file = std::make_shared<File>(memfd_create("nullgpu", MFD_CLOEXEC));
  off_t own_size = 0;
  std::map<ino_t, std::weak_ptr<File>> files{{inode_of(own_file->descriptor()), own_file}};
  std::map<std::pair<const File*, off_t>, std::weak_ptr<Storage>> shared;
};

Known& known() {
  static auto* const instance = new Known;
  return *instance;
}

}  // namespace

File::~File() { close(descriptor_); }
void File::hold(off_t offset, off_t size) const { set_lock(descriptor_, F_RDLCK, offset, size); }
void File::let_go(off_t offset, off_t size) const { set_lock(descriptor_, F_UNLCK, offset, size); }

// The kernel names any one lock in the range, so the search goes on at both sides of it.
off_t File::held_by_others(off_t offset, off_t size) const {
  struct flock lock = lock_on(F_WRLCK, offset, size);
  if (size == 0 || fcntl(descriptor_, F_OFD_GETLK, &lock) != 0 || lock.l_type == F_UNLCK) return 0;
  const off_t begin = std::max(offset, lock.l_start);
  const off_t end = std::min(offset + size, lock.l_start + lock.l_len);
  return held_by_others(offset, begin - offset) + (end - begin) + held_by_others(end, offset + size - end);
}

Card* Card::of(int device) {
  static const char* const folder = std::getenv("NULLGPU_CARD");
  static auto& cards = *new std::map<int, Card>;
  if (!folder || !*folder || device == kHost) return nullptr;
  return &cards.try_emplace(device, folder, device).first->second;
}

Card::Card(const char* folder, int device)
    : file_(open_card(folder, device)),
      onlooker_(open_card(folder, device)),
      private_offset_(new_range(device_capacity())) {}

void Card::lock() const {
  while (flock(file_.descriptor(), LOCK_EX) != 0 && errno == EINTR) {
  }
}

void Card::unlock() const { flock(file_.descriptor(), LOCK_UN); }

// The file's only contents are the end of the last range.
off_t Card::new_range(std::size_t bytes) const {
  off_t begin = 0;
  lock();
  if (pread(file_.descriptor(), &begin, sizeof begin, 0) != sizeof begin) begin = 1;
  const off_t end = begin + off_t(bytes);
  if (pwrite(file_.descriptor(), &end, sizeof end, 0) != sizeof end) std::perror("nullgpu: NULLGPU_CARD");
  unlock();
  return begin;
}

std::size_t Card::used() const { return onlooker_.held_by_others(0, std::numeric_limits<off_t>::max()); }

void Card::add_private(std::ptrdiff_t bytes) {
  if (bytes > 0) file_.hold(private_offset_ + private_bytes_, bytes);
  private_bytes_ += bytes;
  if (bytes < 0) file_.let_go(private_offset_ + private_bytes_, -bytes);
}

off_t Card::share(std::size_t bytes) {
  const off_t offset = new_range(bytes);
  lock();
  file_.hold(offset, bytes);
  add_private(-off_t(bytes));
  unlock();
  return offset;
}

Storage::Storage(std::shared_ptr<File> file, off_t offset, const Label& label, bool is_own)
    : file_(std::move(file)), offset_(offset), label_(label), is_own_(is_own) {}

Storage::~Storage() {
  if (card()) card()->file().let_go(label_.card_offset, size());
  if (is_shared()) {
    known().shared.erase({file_.get(), offset_});
    file_->let_go(offset_, 1);
    if (file_->held_by_others(offset_, 1)) return;
  }
  fallocate(file_->descriptor(), FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, offset_, page_size() + size());
}

std::shared_ptr<Storage> Storage::create(std::size_t size, int device) {
  const off_t offset = known().own_size;
  const off_t end = offset + page_size() + size;
  if (ftruncate(known().own_file->descriptor(), end) != 0) return nullptr;
  known().own_size = end;
  return std::make_shared<Storage>(known().own_file, offset, Label{0, size, device, 0}, true);
}

bool Storage::map_at(Address address) const {
  return mmap(to_pointer(address), size(), PROT_NONE, MAP_SHARED | MAP_FIXED, file_->descriptor(),
              offset_ + page_size()) != MAP_FAILED;
}

int Storage::share(const std::shared_ptr<Storage>& storage) {
  const File& file = *storage->file_;
  const off_t offset = storage->offset_;
  if (Label& label = storage->label_; !storage->is_shared()) {
    label.magic = kMagic;
    if (Card* card = Card::of(label.device)) label.card_offset = card->share(label.size);
    file.hold(offset, 1);
    known().shared[{&file, offset}] = storage;
    if (pwrite(file.descriptor(), &label, sizeof label, offset) != sizeof label) return -1;
  }
  const int descriptor = reopen(file.descriptor(), 0);
  if (descriptor < 0) return descriptor;
  lseek(descriptor, offset, SEEK_SET);
  set_lock(descriptor, F_RDLCK, offset, 1);
  return descriptor;
}

Storage::Locator Storage::locator() const { return {getpid(), file_->descriptor(), offset_}; }

std::shared_ptr<Storage> Storage::open(const Locator& locator) {
  const std::string path = "/proc/" + std::to_string(locator.process) + "/fd/" + std::to_string(locator.descriptor);
  const File file(::open(path.c_str(), O_RDWR | O_CLOEXEC));
  return lseek(file.descriptor(), locator.offset, SEEK_SET) < 0 ? nullptr : open(file.descriptor());
}

std::shared_ptr<Storage> Storage::open(int descriptor) {
  Label label{};
  const off_t offset = lseek(descriptor, 0, SEEK_CUR);
  if (pread(descriptor, &label, sizeof label, offset) != sizeof label || label.magic != kMagic) return nullptr;
  std::weak_ptr<File>& known_file = known().files[inode_of(descriptor)];
  std::shared_ptr<File> file = known_file.lock();
  if (!file) known_file = file = std::make_shared<File>(reopen(descriptor, O_CLOEXEC));
  if (file->descriptor() < 0) return nullptr;
  std::weak_ptr<Storage>& known_storage = known().shared[{file.get(), offset}];
  if (std::shared_ptr<Storage> storage = known_storage.lock()) return storage;

  auto storage = std::make_shared<Storage>(file, offset, label, false);
  known_storage = storage;
  file->hold(offset, 1);
  if (Card* card = storage->card()) card->file().hold(label.card_offset, label.size);
  return storage;
}

}  // namespace nullgpu
