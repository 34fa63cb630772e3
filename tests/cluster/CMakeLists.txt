shell_suites(cluster hosts tools)
