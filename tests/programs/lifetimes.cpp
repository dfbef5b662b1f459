// Reports the construction and destruction of two static objects.
#include "whereabouts.h"
#include <iostream>

struct Noisy {
  const char *name;
  explicit Noisy(const char *name) : name(name) { std::cout << "construct " << name << '\n'; }
  ~Noisy() { std::cout << "destroy " << name << '\n'; }
};

static const bool said_where = (say_where(), true);
static Noisy first("first");
static Noisy second("second");

int main() { std::cout << "main\n"; }
