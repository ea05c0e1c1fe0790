// How Python passes kernel arguments: addresses and codes as integers, structures as tuples.
// The extension sees no torch header, so one binary serves every torch release.
#pragma once

#include <pybind11/pybind11.h>

#include <tuple>
#include <type_traits>

namespace svi {

// The Python-side form of a kernel argument of type T, and the way from one to the other.
template <class T, class = void>
struct Passed {
  using type = T;
  static T get(T value) { return value; }
};

template <class T>
struct Passed<T*> {
  using type = uintptr_t;
  static T* get(type address) { return reinterpret_cast<T*>(address); }
};

template <class T>
struct Passed<T, std::enable_if_t<std::is_enum_v<T>>> {
  using type = int;
  static T get(type code) { return static_cast<T>(code); }
};

// For specialisations of Passed: a structure with these fields, as a tuple.
template <class T, class... Fields>
struct PassedAsTuple {
  using type = std::tuple<typename Passed<Fields>::type...>;
  static T get(const type& tuple) {
    return std::apply([](auto... fields) { return T{Passed<Fields>::get(fields)...}; }, tuple);
  }
};

}  // namespace svi
