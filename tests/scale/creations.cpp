#include "scale/creations.h"

#include <fcntl.h>

#include <algorithm>
#include <array>

namespace softhca::test {
namespace {

// Deep, so that few of them fill the memory that the process already has.
constexpr uint32_t kDeep = 4096;

template <typename Object, int (*Verb)(Object*)>
int destroy_as(void* object) {
  return Verb(static_cast<Object*>(object));
}

ibv_td* new_td(ibv_context* context) {
  ibv_td_init_attr init{};
  return ibv_alloc_td(context, &init);
}

ibv_dm* new_dm(ibv_context* context) {
  ibv_alloc_dm_attr init{.length = 64};
  return ibv_alloc_dm(context, &init);
}

ibv_xrcd* new_xrcd(ibv_context* context) {
  ibv_xrcd_init_attr init{IBV_XRCD_INIT_ATTR_FD | IBV_XRCD_INIT_ATTR_OFLAGS, -1, O_CREAT};
  return ibv_open_xrcd(context, &init);
}

ibv_qp* new_xrc_target(ibv_xrcd* xrcd) {
  ibv_qp_init_attr_ex init{.qp_type = IBV_QPT_XRC_RECV, .comp_mask = IBV_QP_INIT_ATTR_XRCD, .xrcd = xrcd};
  return ibv_create_qp_ex(xrcd->context, &init);
}

void* new_parent_domain(const Stock& stock) {
  ibv_parent_domain_init_attr init{.pd = stock.pd, .td = stock.td.get()};
  return ibv_alloc_parent_domain(stock.context, &init);
}

void* new_region(const Stock& stock) {
  return ibv_reg_mr(stock.pd, stock.pages.data(), stock.pages.size(), kAllAccess);
}

void* new_dm_region(const Stock& stock) {
  return ibv_reg_dm_mr(stock.pd, stock.dm.get(), 0, 64, IBV_ACCESS_ZERO_BASED);
}

void* new_ah(const Stock& stock) {
  ibv_ah_attr route{.dlid = 1, .port_num = kPort};
  return ibv_create_ah(stock.pd, &route);
}

void* new_extended_cq(const Stock& stock) {
  ibv_cq_init_attr_ex init{.cqe = kDeep};
  return ibv_create_cq_ex(stock.context, &init);
}

void* new_srq(const Stock& stock) {
  ibv_srq_init_attr init{.attr = {kDeep, 1}};
  return ibv_create_srq(stock.pd, &init);
}

void* new_xrc_srq(const Stock& stock) {
  ibv_srq_init_attr_ex init{
      .attr = {kDeep, 1},
      .comp_mask = IBV_SRQ_INIT_ATTR_TYPE | IBV_SRQ_INIT_ATTR_PD | IBV_SRQ_INIT_ATTR_XRCD | IBV_SRQ_INIT_ATTR_CQ,
      .srq_type = IBV_SRQT_XRC,
      .pd = stock.pd,
      .xrcd = stock.xrcd.get(),
      .cq = stock.cq};
  return ibv_create_srq_ex(stock.context, &init);
}

template <ibv_qp_type Type>
void* new_qp(const Stock& stock) {
  ibv_qp_init_attr init{.send_cq = stock.cq, .recv_cq = stock.cq, .cap = {kDeep, kDeep, 1, 1}, .qp_type = Type};
  return ibv_create_qp(stock.pd, &init);
}

void* new_extended_qp(const Stock& stock) {
  ibv_qp_init_attr_ex init{.send_cq = stock.cq,
                           .recv_cq = stock.cq,
                           .cap = {kDeep, kDeep, 1, 1},
                           .qp_type = IBV_QPT_RC,
                           .comp_mask = IBV_QP_INIT_ATTR_PD | IBV_QP_INIT_ATTR_SEND_OPS_FLAGS,
                           .pd = stock.pd,
                           .send_ops_flags = IBV_QP_EX_WITH_SEND};
  return ibv_create_qp_ex(stock.context, &init);
}

void* new_qp_handle(const Stock& stock) {
  ibv_qp_open_attr init{.comp_mask = IBV_QP_OPEN_ATTR_NUM | IBV_QP_OPEN_ATTR_XRCD | IBV_QP_OPEN_ATTR_TYPE,
                        .qp_num = stock.xrc_target->qp_num,
                        .xrcd = stock.xrcd.get(),
                        .qp_type = IBV_QPT_XRC_RECV};
  return ibv_open_qp(stock.context, &init);
}

rdma_cm_id* new_listener(rdma_event_channel* channel) {
  rdma_cm_id* id = nullptr;
  if (rdma_create_id(channel, &id, nullptr, RDMA_PS_TCP) != 0) return nullptr;
  sockaddr_in address{.sin_family = AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}};
  if (rdma_bind_addr(id, reinterpret_cast<sockaddr*>(&address)) == 0 && rdma_listen(id, 1) == 0) return id;
  const int error = errno;
  rdma_destroy_id(id);
  errno = error;
  return nullptr;
}

int destroy_cm_channel(void* channel) {
  rdma_destroy_event_channel(static_cast<rdma_event_channel*>(channel));
  return 0;
}

constexpr ibv_gid kGroup{.raw = {0xff, 0x0e, 1}};
constexpr uint16_t kGroupLid = 0xc001;

void* new_attachment(const Stock& stock) {
  errno = ibv_attach_mcast(stock.datagram_qp.get(), &kGroup, kGroupLid);
  return errno == 0 ? stock.datagram_qp.get() : nullptr;
}

// Attaching again does nothing, so only the first detachment finds the QP attached.
int detach(void* qp) {
  const int error = ibv_detach_mcast(static_cast<ibv_qp*>(qp), &kGroup, kGroupLid);
  return error == EINVAL ? 0 : error;
}

int free_device_list(void* list) {
  ibv_free_device_list(static_cast<ibv_device**>(list));
  return 0;
}

}  // namespace

Stock::Stock(const Endpoint& end)
    : context(end.context.get()),
      pd(end.pd.get()),
      cq(end.send_cq.get()),
      td(own(new_td(context), "ibv_alloc_td")),
      dm(own(new_dm(context), "ibv_alloc_dm")),
      xrcd(own(new_xrcd(context), "ibv_open_xrcd")),
      xrc_target(own(new_xrc_target(xrcd.get()), "ibv_create_qp_ex")),
      datagram_qp(pd, {.send_cq = cq, .recv_cq = cq, .cap = {1, 1, 1, 1}, .qp_type = IBV_QPT_UD}),
      cm_channel(rdma_create_event_channel(), rdma_destroy_event_channel),
      listener(cm_channel ? new_listener(cm_channel.get()) : nullptr, rdma_destroy_id) {
  if (!listener) fail(errno, "rdma_listen");
  fill(pages.bytes(), 1);
}

std::span<const Creation> creations() {
  using enum Creation::Takes;
  constexpr auto kDestroyPd = destroy_as<ibv_pd, ibv_dealloc_pd>;
  constexpr auto kDestroyMr = destroy_as<ibv_mr, ibv_dereg_mr>;
  constexpr auto kDestroyCq = destroy_as<ibv_cq, ibv_destroy_cq>;
  constexpr auto kDestroySrq = destroy_as<ibv_srq, ibv_destroy_srq>;
  constexpr auto kDestroyQp = destroy_as<ibv_qp, ibv_destroy_qp>;
  static const std::array kAll{
      Creation{"device_list", kNothing, [](const Stock&) -> void* { return ibv_get_device_list(nullptr); },
               free_device_list},
      Creation{"context", kDescriptors,
               [](const Stock& stock) -> void* { return ibv_open_device(stock.context->device); },
               destroy_as<ibv_context, ibv_close_device>},
      Creation{"channel", kDescriptors,
               [](const Stock& stock) -> void* { return ibv_create_comp_channel(stock.context); },
               destroy_as<ibv_comp_channel, ibv_destroy_comp_channel>},
      Creation{"pd", kNothing, [](const Stock& stock) -> void* { return ibv_alloc_pd(stock.context); }, kDestroyPd},
      Creation{"td", kNothing, [](const Stock& stock) -> void* { return new_td(stock.context); },
               destroy_as<ibv_td, ibv_dealloc_td>},
      Creation{"parent_domain", kNothing, new_parent_domain, kDestroyPd},
      Creation{"mr", kQueueMemory, new_region, kDestroyMr},
      Creation{"mw", kQueueMemory, [](const Stock& stock) -> void* { return ibv_alloc_mw(stock.pd, IBV_MW_TYPE_1); },
               destroy_as<ibv_mw, ibv_dealloc_mw>},
      Creation{"dm", kNothing, [](const Stock& stock) -> void* { return new_dm(stock.context); },
               destroy_as<ibv_dm, ibv_free_dm>},
      Creation{"dm_mr", kQueueMemory, new_dm_region, kDestroyMr},
      Creation{"ah", kNothing, new_ah, destroy_as<ibv_ah, ibv_destroy_ah>},
      Creation{"cq", kQueueMemory,
               [](const Stock& stock) -> void* { return ibv_create_cq(stock.context, kDeep, nullptr, nullptr, 0); },
               kDestroyCq},
      Creation{"extended_cq", kQueueMemory, new_extended_cq, kDestroyCq},
      Creation{"srq", kQueueMemory, new_srq, kDestroySrq},
      Creation{"rc_qp", kQueueMemory, new_qp<IBV_QPT_RC>, kDestroyQp},
      Creation{"ud_qp", kQueueMemory, new_qp<IBV_QPT_UD>, kDestroyQp},
      Creation{"extended_qp", kQueueMemory, new_extended_qp, kDestroyQp},
      Creation{"xrcd", kNothing, [](const Stock& stock) -> void* { return new_xrcd(stock.context); },
               destroy_as<ibv_xrcd, ibv_close_xrcd>},
      Creation{"xrc_srq", kQueueMemory, new_xrc_srq, kDestroySrq},
      Creation{"xrc_target", kNothing, [](const Stock& stock) -> void* { return new_xrc_target(stock.xrcd.get()); },
               kDestroyQp},
      Creation{"xrc_target_handle", kNothing, new_qp_handle, kDestroyQp},
      Creation{"attachment", kNothing, new_attachment, detach},
      Creation{"cm_channel", kDescriptors, [](const Stock&) -> void* { return rdma_create_event_channel(); },
               destroy_cm_channel},
      Creation{"listener", kNothing, [](const Stock& stock) -> void* { return new_listener(stock.cm_channel.get()); },
               destroy_as<rdma_cm_id, rdma_destroy_id>}};
  return kAll;
}

const Creation& creation_of(std::string_view name) {
  const auto all = creations();
  const auto found = std::find_if(all.begin(), all.end(), [&](const Creation& one) { return one.name == name; });
  if (found == all.end()) fail(EINVAL, "creation_of");
  return *found;
}

}  // namespace softhca::test
