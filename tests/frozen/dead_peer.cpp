// A dead peer's memory is freed only once no process has its files open or mapped.

#include <sys/stat.h>

#include <algorithm>
#include <filesystem>
#include <fstream>
#include <set>
#include <thread>

#include "support/peer.h"
#include "support/wait.h"

namespace softhca::test {
namespace {

// The inodes of softhca's memfds that a process has open or mapped.
std::set<ino_t> memfds_of(pid_t pid) {
  const std::string process = "/proc/" + std::to_string(pid);
  const auto is_ours = [](const std::string& name) { return name.find("/memfd:softhca") != std::string::npos; };
  std::set<ino_t> inodes;
  for (const auto& entry : std::filesystem::directory_iterator(process + "/fd")) {
    std::error_code closed;
    struct stat file {};
    if (is_ours(std::filesystem::read_symlink(entry, closed)) && stat(entry.path().c_str(), &file) == 0)
      inodes.insert(file.st_ino);
  }
  std::ifstream maps(process + "/maps");
  ino_t inode = 0;
  for (std::string field, name; std::getline(maps >> field >> field >> field >> field >> inode, name);) {
    if (is_ours(name)) inodes.insert(inode);
  }
  return inodes;
}

// Reading /proc without a pause would take a core for a second.
constexpr Milliseconds kBetweenLooks{10};

TEST(DeadPeer, GivesItsMemoryBackWhileIdleQpsLeadToIt) {
  std::deque<Endpoint> survivors;
  std::deque<Peer> peers;
  std::set<ino_t> files;
  const auto count_held = [&] {
    return std::ranges::count_if(memfds_of(getpid()), [&](ino_t inode) { return files.contains(inode); });
  };
  for (const ibv_qp_type type : {IBV_QPT_RC, IBV_QPT_UC, IBV_QPT_UD}) survivors.emplace_back(Shape{.type = type});
  const std::set<ino_t> own = memfds_of(getpid());
  for (Endpoint& local : survivors) {
    Peer& peer = peers.emplace_back(local.shape);
    connect(local.qp, peer);
    // This one never sends.
    local.add_qp().connect(peer.address());
    peer.run([](Endpoint& end) { end.receive({end.memory.sge(kPage, kKiB)}); });
    ASSERT_EQ(local.qp.execute({.sges = {local.memory.sge(0, kKiB)}}), IBV_WC_SUCCESS);
    files.merge(memfds_of(peer.pid()));
  }
  // The peers have ours as well.
  for (const ino_t inode : own) files.erase(inode);
  ASSERT_GE(count_held(), std::ssize(peers));

  for (Peer& peer : peers) peer.kill();
  EXPECT_TRUE(eventually([&] {
    std::this_thread::sleep_for(kBetweenLooks);
    return count_held() == 0;
  }));
  for (const Endpoint& local : survivors) EXPECT_EQ(local.qp.state(), IBV_QPS_RTS);
}

}  // namespace
}  // namespace softhca::test
