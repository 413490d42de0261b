# shellcheck shell=bash
# What the scripts share: the cache directory and the installation of Debian packages.

# Outside the checkout and the home directory, because the tests' jobs run as other users.
cache=${BROOD_TEST_CACHE:-/var/tmp/brood-cache-$(id -u)}

die() {
  echo "brood: $*" >&2
  exit 1
}

# lock_cache NAME: creates the cache, and holds up other users of NAME until this script ends.
lock_cache() {
  umask 022
  mkdir -p "$cache"
  [ -O "$cache" ] || die "$cache belongs to another user: set BROOD_TEST_CACHE to a directory of your own"
  exec 9>"$cache/$1.lock"
  flock 9
}

# debian PACKAGE...: installs those that are missing.
debian() {
  local package missing=() root=()
  if ! command -v dpkg-query >/dev/null; then
    echo "brood: this is not Debian; assuming that you have the equivalents of: $*" >&2
    return
  fi
  for package; do
    [[ $(dpkg-query -W -f '${db:Status-Status}' "$package" 2>/dev/null) == installed* ]] || missing+=("$package")
  done
  [ ${#missing[@]} != 0 ] || return 0
  if [ "$(id -u)" != 0 ]; then
    command -v sudo >/dev/null || die "packages are missing: as root, run: apt-get install ${missing[*]}"
    root=(sudo)
  fi
  echo "brood: installing ${missing[*]}" >&2
  "${root[@]}" apt-get -qq update
  "${root[@]}" env DEBIAN_FRONTEND=noninteractive \
    apt-get -qq -o DPkg::Lock::Timeout=300 install --no-install-recommends "${missing[@]}" >/dev/null
}

# debian_source SUITE PACKAGE: unpacks its upstream tarball into ./source, without touching the system's apt state.
debian_source() {
  local suite=$1 package=$2 mirror
  # shellcheck disable=SC1091,SC2016
  mirror=$(. /etc/os-release && apt-get indextargets --no-release-info --format '$(REPO_URI)' \
    "Release: $VERSION_CODENAME" 'Component: main' 'Created-By: Packages' | sed -n 1p)
  [ -n "$mirror" ] || die "apt names no Debian mirror to take the source of $package from"
  mkdir -p source lists/partial cache/archives/partial none
  echo "deb-src [signed-by=/usr/share/keyrings/debian-archive-keyring.gpg] $mirror $suite main" >sources.list
  local apt=(apt-get -qq -o "Dir::Etc::SourceList=$PWD/sources.list" -o "Dir::Etc::SourceParts=$PWD/none"
    -o "Dir::State::Lists=$PWD/lists" -o "Dir::Cache=$PWD/cache" -o "APT::Sandbox::User=$(id -un)")
  "${apt[@]}" update
  "${apt[@]}" source --download-only "$package"
  tar -xf ./*.orig.tar.[gxb]z* -C source --strip-components=1
}
