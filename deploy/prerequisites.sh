# shellcheck shell=bash
# Installs what a machine lacks for building, running and testing remuda. Other scripts source it.
# It installs with apt. Elsewhere, it says what is missing.

export PATH="$PATH:/usr/local/bin:/usr/sbin:$HOME/.local/bin:$HOME/.cargo/bin"

say() { printf '==> %s\n' "$*" >&2; }

fail() {
    printf 'error: %s\n' "$*" >&2
    exit 1
}

as_root() {
    if [ "$(id -u)" -eq 0 ]; then "$@"; else sudo "$@"; fi
}

has() { command -v "$1" >/dev/null; }

apt_update() {
    [ -n "${apt_is_current:-}" ] || as_root apt-get update -qq
    apt_is_current=yes
}

# need PACKAGE CHECK...: installs PACKAGE unless the command CHECK succeeds.
need() {
    local package=$1
    shift
    "$@" >/dev/null 2>&1 && return
    has apt-get || fail "install what Debian calls $package, then run this again"
    say "installing $package"
    apt_update
    as_root env DEBIAN_FRONTEND=noninteractive apt-get install -qq -y ${bare:+--no-install-recommends} "$package" >/dev/null
}

# The same, without what PACKAGE only recommends.
need_bare() { bare=yes need "$@"; }

has_static_libc() { [ -f "$(cc -print-file-name=libc.a)" ]; }

need_build_tools() {
    has cargo || fail "install Rust first, with rustup"
    need gcc has cc
    need libc6-dev has_static_libc
}

need_docker() {
    need docker.io has docker
    docker info >/dev/null 2>&1 && return
    if as_root docker info >/dev/null 2>&1; then
        fail "you may not use Docker: run 'sudo usermod -aG docker $(id -un)' and log in again"
    fi
    say "starting Docker"
    as_root systemctl start docker 2>/dev/null || as_root service docker start
    for _ in $(seq 60); do
        docker info >/dev/null 2>&1 && return
        sleep 0.5
    done
    fail "Docker does not answer; see 'docker info'"
}

# has_nats_as NAME VERSION: whether a program NAME on the PATH is a nats-server of VERSION or later.
has_nats_as() {
    local program version
    while read -r program; do
        version=$("$program" --version) || continue
        printf '%s\n%s\n' "$2" "${version##*v}" | sort --check=quiet --version-sort && return
    done < <(type -aP "$1")
    return 1
}

distribution() {
    # shellcheck source=/dev/null
    (. /etc/os-release && echo "$ID")
}

# apt_source SUITE: prints the line of sources.list for another release of this machine's
# distribution, on the mirror that apt already uses.
apt_source() {
    local id label
    id=$(distribution)
    case $id in
    debian) label=Debian ;;
    ubuntu) label=Ubuntu ;;
    *) return 1 ;;
    esac
    # shellcheck disable=SC2016 # apt expands these
    apt-get indextargets --format '$(LABEL) $(RELEASE) $(REPO_URI)' |
        awk -v label="$label" -v suite="$1" -v keyring="/usr/share/keyrings/$id-archive-keyring.gpg" \
            '$1 == label && $2 !~ /-/ && !found++ {
                print "deb [signed-by=" keyring "]", $3, suite, (label == "Debian" ? "main" : "universe")
            }'
}

# fetch_nats SUITE NAME: installs the nats-server of a later release as the program NAME. It runs here
# because it needs only the C library. A private apt state leaves the machine's sources alone.
fetch_nats() {
    has apt-get || return 1
    say "fetching nats-server from $1"
    apt_update
    local work target=/usr/local/bin
    [ "$(id -u)" -eq 0 ] || target=$HOME/.local/bin
    work=$(mktemp -d)
    mkdir -p "$work"/{lists/partial,cache/archives/partial,sources} "$target"
    local private=(-qq "-oDir::State::Lists=$work/lists" "-oDir::Cache=$work/cache"
        "-oDir::Etc::SourceParts=$work/sources" -oDir::Etc::SourceList=/dev/null
        "-oAPT::Sandbox::User=$(id -un)")
    local status=0
    apt_source "$1" >"$work/sources/later.list" &&
        apt-get "${private[@]}" update &&
        (cd "$work" && apt-get "${private[@]}" download nats-server) &&
        dpkg -x "$work"/nats-server_*.deb "$work/unpacked" &&
        install "$work"/unpacked/usr/*bin/nats-server "$target/$2" || status=$?
    rm -rf "$work"
    return "$status"
}

# Fails, and ends nothing, where apt has no server that is new enough.
need_nats() {
    has_nats_as nats-server 2.10.23 && return
    case $(distribution) in
    debian) fetch_nats trixie nats-server ;;
    ubuntu) fetch_nats resolute nats-server ;;
    esac
    has_nats_as nats-server 2.10.23
}

# A second server, which only the tests of heads run: Debian testing's, as `nats-server-newer`.
need_newer_nats() {
    has_nats_as nats-server-newer 2.15 && return
    [ "$(distribution)" = debian ] || return 1
    fetch_nats forky nats-server-newer
    has_nats_as nats-server-newer 2.15
}

# Unpacked and not installed, since the package would start a server of its own.
need_prometheus() {
    has prometheus && has promtool && return
    has apt-get || fail "install prometheus and promtool, then run this again"
    say "fetching prometheus"
    apt_update
    local work target=/usr/local/bin
    [ "$(id -u)" -eq 0 ] || target=$HOME/.local/bin
    work=$(mktemp -d)
    mkdir -p "$target"
    # Later releases have promtool in a package of its own.
    (cd "$work" && apt-get -qq "-oAPT::Sandbox::User=$(id -un)" download '?exact-name(prometheus)' '?exact-name(promtool)')
    find "$work" -name '*.deb' -exec dpkg -x {} "$work/unpacked" \;
    install "$work"/unpacked/usr/bin/{prometheus,promtool} "$target/"
    rm -rf "$work"
}
