# Reads lines of "FIGURE VALUE", sorted by value, and then figures.txt. Prints each median.

function rounded(value) { return sprintf(value >= 100 || value <= -100 ? "%.0f" : "%.3g", value) }

FILENAME !~ /figures\.txt$/ { values[$1, ++runs[$1]] = $2; next }

/^[^#]/ && $2 in runs {
  if (!printed++) printf "\n%-10s%9s %-19s%s\n", "row", "median", " range", "target"
  count = runs[$2]
  median = (values[$2, int((count + 1) / 2)] + values[$2, int(count / 2) + 1]) / 2
  bound = substr($3, 3) + 0
  verdict = $3 == "-" ? "" : $3 (($3 ~ /^</ ? median <= bound : median >= bound) ? " met" : " MISSED")
  match($0, /^[^ ]+ +[^ ]+ +[^ ]+ +/)
  printf "%-10s%9s  %-18s%-15s%s\n", $1, rounded(median),
    rounded(values[$2, 1]) " to " rounded(values[$2, count]), verdict, substr($0, RLENGTH + 1)
}
