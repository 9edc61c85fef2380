// A fabric belongs to one user, and decides who meets whom.

#include <sys/prctl.h>
#include <sys/stat.h>

#include <filesystem>
#include <fstream>
#include <system_error>

#include "invariants/tools.h"
#include "support/transfer.h"
#include "support/wait.h"

namespace softhca::test {
namespace {

namespace fs = std::filesystem;

class RuntimeDirectory : public testing::Test {
 protected:
  RuntimeDirectory() {
    std::string name = fs::temp_directory_path() / "softhca-XXXXXX";
    if (mkdtemp(name.data()) == nullptr) fail(errno, "mkdtemp");
    scratch_ = name;
    root_ = scratch_ / "run";
  }
  ~RuntimeDirectory() override { fs::remove_all(scratch_); }

  Launch in_fabric(const std::string& name) const {
    return {{"SOFTHCA_RUNTIME_DIR=" + root_.string(), "SOFTHCA_FABRIC=" + name}, {}, output_.descriptor()};
  }

  void expect_refused(const fs::path& path, const std::string& cause) const {
    Peer(in_fabric("lab")).run([] { EXPECT_THROW(Endpoint(), std::system_error); });
    EXPECT_TRUE(output_.mentions(path));
    EXPECT_TRUE(output_.mentions(cause));
  }

  static void make(const fs::path& path, mode_t mode) {
    fs::create_directory(path);
    must(chmod(path.c_str(), mode), "chmod");
  }

  fs::path scratch_;
  fs::path root_;
  Output output_;
};

TEST_F(RuntimeDirectory, IsPrivateWhateverTheUmask) {
  Peer peer(in_fabric("lab"));
  peer.run([] { umask(0); });
  peer.open();
  EXPECT_EQ(fs::status(root_).permissions(), fs::perms::owner_all);
  EXPECT_EQ(fs::status(root_ / "lab").permissions(), fs::perms::owner_all);
}

TEST_F(RuntimeDirectory, IsRefusedIfOthersCanEnter) {
  make(root_, 0750);
  expect_refused(root_, "0750");
}

TEST_F(RuntimeDirectory, IsRefusedIfOthersCanEnterTheFabric) {
  make(root_, 0700);
  make(root_ / "lab", 0707);
  expect_refused(root_ / "lab", "0707");
}

TEST_F(RuntimeDirectory, IsRefusedIfItIsALink) {
  make(scratch_ / "target", 0700);
  fs::create_directory_symlink(scratch_ / "target", root_);
  expect_refused(root_, "symbolic link");
  EXPECT_TRUE(fs::is_empty(scratch_ / "target"));
}

TEST_F(RuntimeDirectory, IsRefusedIfTheFabricIsALink) {
  make(root_, 0700);
  make(scratch_ / "target", 0700);
  fs::create_directory_symlink(scratch_ / "target", root_ / "lab");
  expect_refused(root_ / "lab", "symbolic link");
  EXPECT_TRUE(fs::is_empty(scratch_ / "target"));
}

TEST_F(RuntimeDirectory, IsRefusedIfAnotherUserOwnsIt) {
  make(root_, 0700);
  // Only root can give a directory away. Anyone else names one of root's, which they cannot write to.
  if (chown(root_.c_str(), geteuid() + 1, -1) != 0) root_ = "/usr";
  expect_refused(root_, "another user");
}

// Every release begins the registry with its layout's number and its own name.
TEST_F(RuntimeDirectory, AFabricOfAnotherReleaseIsRefusedByName) {
  const Peer member(Shape{}, in_fabric("lab"));
  std::fstream(root_ / "lab/registry") << "\xff\xff\xff\x7f"
                                       << "99.8.7" << '\0';
  expect_refused(root_ / "lab", "99.8.7");
}

TEST_F(RuntimeDirectory, IsEmptyAfterTheLastMemberLeaves) {
  {
    const Peer first(Shape{}, in_fabric("lab"));
    const Peer second(Shape{}, in_fabric("lab"));
    EXPECT_FALSE(fs::is_empty(root_));
  }
  EXPECT_TRUE(fs::is_empty(root_));
}

TEST_F(RuntimeDirectory, IsClearedOfWhatAKilledRunLeft) {
  const Peer bystander(Shape{}, in_fabric("live"));
  Peer(Shape{}, in_fabric("stale")).kill();
  ASSERT_TRUE(fs::exists(root_ / "stale"));
  const Peer next(Shape{}, in_fabric("next"));
  EXPECT_FALSE(fs::exists(root_ / "stale"));
  EXPECT_TRUE(fs::exists(root_ / "live"));
}

// As after a power cut, or after another release was killed.
TEST_F(RuntimeDirectory, AStaleFabricIsReplacedWhateverItsRegistryHolds) {
  for (const char* start : {"", "\xff",
                            "\xff\xff\xff\x7f"
                            "99.8.7"}) {
    Peer(Shape{}, in_fabric("lab")).kill();
    std::ofstream(root_ / "lab/registry") << start;
    Peer next(Shape{.type = IBV_QPT_UD}, in_fabric("lab"));
    next.connect(next.address());
    next.run([](Endpoint& end) {
      end.receive({});
      EXPECT_EQ(end.qp.execute({}), IBV_WC_SUCCESS);
      EXPECT_TRUE(completes(end.recv_cq.get(), 0));
    });
  }
  EXPECT_EQ(output_.text(), "");
}

TEST_F(RuntimeDirectory, KeepsWhatIsNotAFabric) {
  make(root_, 0700);
  make(root_ / "project", 0755);
  make(root_ / "pipes", 0700);
  make(root_ / "lab", 0700);
  const std::array files{root_ / "project/registry", root_ / "project/process-notes", root_ / "lab/notes"};
  for (const fs::path& file : files) std::ofstream(file) << "mine";
  must(mkfifo((root_ / "pipes/registry").c_str(), 0600), "mkfifo");
  Peer(in_fabric("lab")).open();
  for (const fs::path& file : files) EXPECT_TRUE(fs::exists(file)) << file;
  EXPECT_TRUE(fs::is_fifo(root_ / "pipes/registry"));
}

TEST_F(RuntimeDirectory, OtherFabricsDoNotMeet) {
  Peer here(Shape{}, in_fabric("here"));
  Peer there(Shape{}, in_fabric("there"));
  // Numbers repeat from one fabric to the next, so the target is one that only the other has.
  const Address source = here.address();
  const Address target = there.run([=](Endpoint& end) {
    end.add_qp().connect(source);
    return end.qps[0].address();
  });
  ASSERT_NE(source.qp_num, target.qp_num);
  here.connect(target, kImpatient);
  here.run([remote = there.memory()](Endpoint& end) {
    EXPECT_EQ(end.qp.execute({IBV_WR_RDMA_WRITE, {end.memory.put({0, 100, 1})}, remote}), IBV_WC_RETRY_EXC_ERR);
  });
  there.run([](Endpoint& end) { EXPECT_TRUE(end.memory.untouched()); });
}

TEST(Nodes, HaveAddressesOfTheirOwnAndMeet) {
  for (const bool global : {false, true}) {
    Peer peer(Shape{}, {.environment = {"SOFTHCA_NODE=other"}});
    Endpoint local;
    EXPECT_NE(peer.address().lid, local.qp.address().lid);
    EXPECT_NE(peer.address().gid.global.interface_id, local.qp.address().gid.global.interface_id);
    connect(local.qp, peer, {.global = global});
    expect_traffic(local, peer);
  }
}

TEST(Nodes, AQueuePairIsNotReachedAtAnotherNodesAddress) {
  Peer bystander(Shape{}, {.environment = {"SOFTHCA_NODE=other"}});
  Peer peer(Shape{});
  Endpoint local;
  Address wrong = bystander.address();
  wrong.qp_num = peer.address().qp_num;
  local.qp.connect(wrong, kImpatient);
  peer.connect(local.qp.address());
  EXPECT_EQ(local.qp.execute({IBV_WR_RDMA_WRITE, {local.memory.sge(0, 8)}, peer.memory()}), IBV_WC_RETRY_EXC_ERR);
}

class NotDumpable : public testing::Test {
 protected:
  NotDumpable() {
    peer_.run([] { must(prctl(PR_SET_DUMPABLE, 0), "prctl"); });
    peer_.open();
    const fs::path descriptor = fs::path("/proc") / std::to_string(peer_.pid()) / "fd/1";
    EXPECT_TRUE(geteuid() == 0 || access(descriptor.c_str(), F_OK) != 0);
  }
  ~NotDumpable() override { prctl(PR_SET_DUMPABLE, 1); }

  void expect_served() {
    Endpoint local;
    connect(local.qp, peer_);
    peer_.run([](Endpoint& end) { must(ibv_req_notify_cq(end.recv_cq.get(), 0), "ibv_req_notify_cq"); });
    expect_traffic(local, peer_);
    peer_.run([](Endpoint& end) { EXPECT_EQ(next_cq_event(end.channel.get()), end.recv_cq.get()); });
  }

  Peer peer_;
};

TEST_F(NotDumpable, APeerIsReachedAndWoken) { expect_served(); }

TEST_F(NotDumpable, BothEndsMayBe) {
  must(prctl(PR_SET_DUMPABLE, 0), "prctl");
  expect_served();
}

}  // namespace
}  // namespace softhca::test
