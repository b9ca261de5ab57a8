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

is_new_enough() { printf '2.10.23\n%s\n' "${1##*v}" | sort --check=quiet --version-sort; }

has_nats() {
    local program
    while read -r program; do
        is_new_enough "$("$program" --version)" && return
    done < <(type -aP nats-server)
    return 1
}

# Where the machine's own release has too old a server, a later release's runs as well: it is one
# program that needs only the C library. A private apt state leaves the machine's sources alone.
later_release() {
    local id label suite keyring
    # shellcheck source=/dev/null
    id=$(. /etc/os-release && echo "$ID")
    case $id in
    debian) label=Debian suite=trixie ;;
    ubuntu) label=Ubuntu suite=resolute ;;
    *) return 1 ;;
    esac
    keyring=/usr/share/keyrings/$id-archive-keyring.gpg
    # shellcheck disable=SC2016 # apt expands these
    apt-get indextargets --format '$(LABEL) $(RELEASE) $(REPO_URI)' |
        awk -v label="$label" -v rest="$suite" -v keyring="$keyring" \
            '$1 == label && $2 !~ /-/ && !found++ {
                print "deb [signed-by=" keyring "]", $3, rest, (label == "Debian" ? "main" : "universe")
            }'
}

# Fails, and ends nothing, where apt has no server that is new enough.
need_nats() {
    has_nats && return
    has apt-get || return 1
    say "fetching nats-server"
    apt_update
    local work target=/usr/local/bin
    [ "$(id -u)" -eq 0 ] || target=$HOME/.local/bin
    work=$(mktemp -d)
    mkdir -p "$work"/{lists/partial,cache/archives/partial,sources} "$target"
    local private=(-qq "-oDir::State::Lists=$work/lists" "-oDir::Cache=$work/cache"
        "-oDir::Etc::SourceParts=$work/sources" -oDir::Etc::SourceList=/dev/null
        "-oAPT::Sandbox::User=$(id -un)")
    later_release >"$work/sources/later.list" &&
        apt-get "${private[@]}" update &&
        (cd "$work" && apt-get "${private[@]}" download nats-server) &&
        dpkg -x "$work"/nats-server_*.deb "$work/unpacked" &&
        install "$work"/unpacked/usr/*bin/nats-server "$target/"
    rm -rf "$work"
    has_nats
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
