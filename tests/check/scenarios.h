// `scenarios NAME` runs the function of that name in a client and in its server.
#pragma once

#include "pair.h"

struct Scenario {
  const char* name;
  void (*run)(void);
};

extern bool serving;
// Each ends with a null name.
extern const struct Scenario kMisuses[];
extern const struct Scenario kStalls[];
extern const struct Scenario kWorkloads[];
