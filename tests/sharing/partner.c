/* The other process of processes_test.cc. It uses the C interface, and takes its orders from standard input. */
#include <cuda_runtime_api.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <poll.h>
#include <stdio.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "orders.h"

static int write_byte(char* to, int value) {
  const char byte = (char)value;
  return (int)cudaMemcpy(to, &byte, 1, cudaMemcpyDefault);
}

static int read_byte(struct order* order) {
  unsigned char byte = 0;
  const int status = (int)cudaMemcpy(&byte, order->pointer, 1, cudaMemcpyDefault);
  order->value = byte;
  return status;
}

static int make_and_share(struct order* order) {
  int status = warmalloc_malloc((void**)&order->pointer, order->size, 0, NULL);
  if (status == 0) status = write_byte(order->pointer, order->value);
  if (status == 0) status = write_byte(order->pointer + order->size - 1, order->value);
  return status == 0 ? warmalloc_share(&order->handle, order->pointer) : status;
}

static int fork_idle_child(void) {
  const pid_t child = fork();
  if (child != 0) return child < 0;
  struct pollfd hangup = {STDIN_FILENO, 0, 0};
  poll(&hangup, 1, -1);
  _exit(0);
}

/* As a container's policy does: the calls that need ptrace rights fail from now on. */
static int forbid_ptrace(void) {
  struct sock_filter rules[] = {
      BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, nr)),
      BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_ptrace, 3, 0),
      BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_pidfd_getfd, 2, 0),
      BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_process_vm_readv, 1, 0),
      BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
      BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | 1),
  };
  const struct sock_fprog policy = {sizeof rules / sizeof *rules, rules};
  return prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) != 0 || prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &policy) != 0;
}

static int limit_descriptors(int count) {
  struct rlimit limit;
  if (getrlimit(RLIMIT_NOFILE, &limit) != 0) return 1;
  limit.rlim_cur = (rlim_t)count;
  return setrlimit(RLIMIT_NOFILE, &limit);
}

static int obey(struct order* order) {
  switch (order->verb) {
    case MAKE_AND_SHARE: return make_and_share(order);
    case FREE_BLOCK: return warmalloc_free(order->pointer);
    case OPEN_HANDLE: return warmalloc_open_shared((void**)&order->pointer, &order->size, &order->handle, 0);
    case CLOSE_BLOCK: return warmalloc_close_shared(order->pointer);
    case READ_BYTE: return read_byte(order);
    case WRITE_BYTE: return write_byte(order->pointer, order->value);
    case FORK_IDLE_CHILD: return fork_idle_child();
    case BECOME_USER: return seteuid((uid_t)order->value);
    case LIMIT_DESCRIPTORS: return limit_descriptors(order->value);
    case FORBID_PTRACE: return forbid_ptrace();
    default: return 1;
  }
}

int main(void) {
  struct order order;
  while (read(STDIN_FILENO, &order, sizeof order) == sizeof order && order.verb != EXIT_NOW) {
    order.status = obey(&order);
    snprintf(order.error, sizeof order.error, "%s", order.status != 0 ? warmalloc_last_error() : "");
    if (write(STDIN_FILENO, &order, sizeof order) != sizeof order) return 1;
  }
  return 0;
}
