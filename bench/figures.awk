# Reads lines of "FIGURE VALUE", sorted by value, and then figures.txt. Prints each median, in a
# Markdown table.

function rounded(value) { return sprintf(value >= 100 || value <= -100 ? "%.0f" : "%.3g", value) }

FILENAME !~ /figures\.txt$/ { values[$1, ++runs[$1]] = $2; next }

/^[^#]/ && $2 in runs {
  if (!printed++) print "\n| Row | Median | Unit | Range | Target | Verdict |\n|---|--:|---|---|---|---|"
  count = runs[$2]
  median = (values[$2, int((count + 1) / 2)] + values[$2, int(count / 2) + 1]) / 2
  bound = substr($3, 3) + 0
  at_most = $3 ~ /^</
  target = $3 == "-" ? "-" : (at_most ? "at most " : "at least ") bound
  verdict = $3 == "-" ? "-" : (at_most ? median <= bound : median >= bound) ? "met" : "**missed**"
  match($0, /^[^ ]+ +[^ ]+ +[^ ]+ +/)
  printf "| `%s` | %s | %s | %s to %s | %s | %s |\n", $1, rounded(median), substr($0, RLENGTH + 1),
    rounded(values[$2, 1]), rounded(values[$2, count]), target, verdict
}
