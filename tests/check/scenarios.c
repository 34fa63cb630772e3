#include "scenarios.h"

bool serving;

static bool run_from(const struct Scenario* scenario) {
  while (scenario->name && strcmp(scenario->name, argument) != 0) ++scenario;
  if (scenario->name) scenario->run();
  return scenario->name;
}

void client(void) { EXPECT(run_from(kMisuses) || run_from(kStalls) || run_from(kWorkloads)); }

void server(void) {
  serving = true;
  client();
}
