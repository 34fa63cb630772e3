# shellcheck shell=bash
# The Debian packages and the tarball work where they are unpacked.
# shellcheck source=tests/packaging/installed.sh
source "$(dirname "$0")/installed.sh"
# shellcheck source=tests/clients/harness.sh
source "$(dirname "$0")/../clients/harness.sh"

type dpkg-shlibdeps &>/dev/null || { echo "skipped: this is not Debian" && exit 77; }
cpack --config "$BUILD_DIR/CPackConfig.cmake" -G "DEB;TGZ" -B . &>cpack.log || fail "cpack"
packages_work .

depends=$(dpkg-deb --field hostverbs_*.deb Depends)
[[ $depends == *libdw1* && $depends != *verbs* ]] || fail "the device depends on $depends"
! dpkg-deb --contents hostverbs_*.deb | grep librpma || fail "the device clashes with librpma"
[[ $(dpkg-deb --contents hostverbs-rpma_*.deb) == *include/librpma.h* ]] || fail "no librpma.h"
