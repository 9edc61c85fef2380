#pragma once

#include "device/pd.h"

namespace softhca::device {

class AddressHandle : public ibv_ah, public Object {
 public:
  AddressHandle(Context& owner, ProtectionDomain& domain, const ibv_ah_attr& path)
      : ibv_ah{&owner.context, &domain},
        Object(owner),
        domain_(owner, &domain),
        route_(owner.route(path)),
        charge_(owner, Resource::kAh) {}

  [[nodiscard]] const Envelope& route() const { return route_; }

 private:
  Use<ProtectionDomain> domain_;
  Envelope route_;
  Charge charge_;
};

}  // namespace softhca::device
