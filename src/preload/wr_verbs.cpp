// The ibv_wr_* API. Only ibv_wr_complete can report an error, so the others keep it until then.
#include "device/qp.h"
#include "preload/abi.h"

namespace softhca::preload {
namespace {

using device::QueuePair;
using device::WrBuilder;

QueuePair& pair_of(ibv_qp_ex* qp) { return *static_cast<QueuePair*>(qp); }

// A destroyed QP whose batch this thread has begun.
thread_local const ibv_qp_ex* refused_batch = nullptr;

bool is_unusable(ibv_qp_ex* qp) { return qp == refused_batch || pair_of(qp).owner().process().is_abandoned(); }

void begin_batch(ibv_qp_ex* qp) {
  if (device::observed()) {
    const int error = on_data_path(std::identity(), [&] { return device::notify(&device::Observer::on_use, qp), 0; });
    refused_batch = error != 0 ? qp : nullptr;
  }
  if (!is_unusable(qp)) pair_of(qp).begin_batch();
}

template <class Step>
void building(ibv_qp_ex* qp, Step step) {
  if (is_unusable(qp)) return;
  WrBuilder& batch = pair_of(qp).batch();
  on_data_path([&](int error) { batch.refuse(error); }, [&] { step(batch); });
}

void rdma(ibv_qp_ex* qp, ibv_wr_opcode opcode, uint32_t rkey, uint64_t address, __be32 immediate = 0) {
  building(qp, [&](WrBuilder& batch) {
    ibv_send_wr& request = batch.begin(opcode);
    request.wr.rdma = {address, rkey};
    request.imm_data = immediate;
  });
}

void atomic(ibv_qp_ex* qp, ibv_wr_opcode opcode, uint32_t rkey, uint64_t address, uint64_t operand, uint64_t swap) {
  building(qp, [&](WrBuilder& batch) { batch.begin(opcode).wr.atomic = {address, operand, swap, rkey}; });
}

void set_sges(ibv_qp_ex* qp, size_t count, const ibv_sge* sges) {
  building(qp, [&](WrBuilder& batch) { batch.set_sges({sges, count}); });
}

void set_inline(ibv_qp_ex* qp, size_t count, const ibv_data_buf* buffers) {
  building(qp, [&](WrBuilder& batch) { batch.set_inline({buffers, count}); });
}

int end_batch(ibv_qp_ex* qp, bool post) {
  if (qp == refused_batch) return EINVAL;
  if (post) building(qp, [&](WrBuilder& /*batch*/) { enter("ibv_wr_complete", &qp->qp_base); });
  return on_data_path(std::identity(), [&] {
    usable(qp->qp_base.context);
    os::note_post();
    return pair_of(qp).end_batch(post);
  });
}

// For an operation that no QP can be created with.
template <class... Arguments>
void unsupported(ibv_qp_ex* qp, Arguments... /*arguments*/) {
  building(qp, [](WrBuilder& batch) { batch.refuse(EOPNOTSUPP); });
}

}  // namespace

void install_wr_ops(ibv_qp_ex& ops) {
  ops.wr_start = begin_batch;
  ops.wr_complete = [](ibv_qp_ex* qp) { return end_batch(qp, true); };
  ops.wr_abort = [](ibv_qp_ex* qp) { end_batch(qp, false); };

  ops.wr_send = [](ibv_qp_ex* qp) { building(qp, [](WrBuilder& batch) { batch.begin(IBV_WR_SEND); }); };
  ops.wr_send_imm = [](ibv_qp_ex* qp, __be32 immediate) {
    building(qp, [&](WrBuilder& batch) { batch.begin(IBV_WR_SEND_WITH_IMM).imm_data = immediate; });
  };
  ops.wr_rdma_read = [](ibv_qp_ex* qp, uint32_t rkey, uint64_t address) { rdma(qp, IBV_WR_RDMA_READ, rkey, address); };
  ops.wr_rdma_write = [](ibv_qp_ex* qp, uint32_t rkey, uint64_t address) {
    rdma(qp, IBV_WR_RDMA_WRITE, rkey, address);
  };
  ops.wr_rdma_write_imm = [](ibv_qp_ex* qp, uint32_t rkey, uint64_t address, __be32 immediate) {
    rdma(qp, IBV_WR_RDMA_WRITE_WITH_IMM, rkey, address, immediate);
  };
  ops.wr_atomic_cmp_swp = [](ibv_qp_ex* qp, uint32_t rkey, uint64_t address, uint64_t compare, uint64_t swap) {
    atomic(qp, IBV_WR_ATOMIC_CMP_AND_SWP, rkey, address, compare, swap);
  };
  ops.wr_atomic_fetch_add = [](ibv_qp_ex* qp, uint32_t rkey, uint64_t address, uint64_t add) {
    atomic(qp, IBV_WR_ATOMIC_FETCH_AND_ADD, rkey, address, add, 0);
  };

  ops.wr_set_sge_list = set_sges;
  ops.wr_set_sge = [](ibv_qp_ex* qp, uint32_t lkey, uint64_t address, uint32_t length) {
    const ibv_sge sge{address, length, lkey};
    set_sges(qp, 1, &sge);
  };
  ops.wr_set_inline_data_list = set_inline;
  ops.wr_set_inline_data = [](ibv_qp_ex* qp, void* address, size_t length) {
    const ibv_data_buf buffer{address, length};
    set_inline(qp, 1, &buffer);
  };
  ops.wr_set_ud_addr = [](ibv_qp_ex* qp, ibv_ah* ah, uint32_t qp_num, uint32_t qkey) {
    building(qp, [&](WrBuilder& batch) {
      device::notify(&device::Observer::on_use, ah);
      batch.current().wr.ud = {ah, qp_num, qkey};
    });
  };

  ops.wr_set_xrc_srqn = [](ibv_qp_ex* qp, uint32_t srq_num) {
    building(qp, [&](WrBuilder& batch) { batch.current().qp_type.xrc.remote_srqn = srq_num; });
  };

  ops.wr_bind_mw = [](ibv_qp_ex* qp, ibv_mw* mw, uint32_t rkey, const ibv_mw_bind_info* info) {
    building(qp, [&](WrBuilder& batch) {
      device::notify(&device::Observer::on_use, mw);
      device::notify(&device::Observer::on_use, info->mr);
      batch.begin(IBV_WR_BIND_MW).bind_mw = {mw, rkey, *info};
    });
  };
  ops.wr_local_inv = [](ibv_qp_ex* qp, uint32_t rkey) {
    building(qp, [&](WrBuilder& batch) { batch.begin(IBV_WR_LOCAL_INV).invalidate_rkey = rkey; });
  };
  ops.wr_send_inv = [](ibv_qp_ex* qp, uint32_t rkey) {
    building(qp, [&](WrBuilder& batch) { batch.begin(IBV_WR_SEND_WITH_INV).invalidate_rkey = rkey; });
  };

  ops.wr_send_tso = unsupported;
  ops.wr_atomic_write = unsupported;
}

}  // namespace softhca::preload
