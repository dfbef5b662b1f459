// What the C++ headers share. It is not for programs to include.

#ifndef JITPORT_OWNED_H
#define JITPORT_OWNED_H

#include <jitport.h>

#include <memory>

namespace jitport {

namespace detail {

template <auto FREE> struct Freeing {
  template <typename Handle> void operator()(Handle *handle) const { FREE(handle); }
};

template <typename Handle, auto FREE> using Owned = std::unique_ptr<Handle, Freeing<FREE>>;

} // namespace detail

} // namespace jitport

#endif // JITPORT_OWNED_H
