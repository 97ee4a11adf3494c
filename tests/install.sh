# shellcheck shell=bash
# Installers for the programs that tests and linters need. Source this file from the repository's
# root. Each does nothing when its program is already there. Only apt installs outside $tools.

mkdir -p "${WEIR_TEST_TOOLS:=target/tools}/bin"
tools=$(cd "$WEIR_TEST_TOOLS" && pwd)
export WEIR_TEST_TOOLS=$tools
export PATH="$tools/bin:$PATH:/usr/sbin"

as_root() {
    if [ "$(id -u)" -eq 0 ]; then "$@"; else sudo "$@"; fi
}

has() {
    command -v "$1" >/dev/null
}

# Debian starts a server when it installs one, unless policy-rc.d forbids it. The tests start their
# own.
apt_install() (
    if ! has apt-get; then
        echo "Install these Debian packages, or their equivalents, and run this again: $*" >&2
        exit 1
    fi
    echo "Installing with apt: $*" >&2
    policy=/usr/sbin/policy-rc.d
    if [ ! -e $policy ]; then
        trap 'as_root rm -f $policy' EXIT
        printf '#!/bin/sh\nexit 101\n' | as_root tee $policy >/dev/null
        as_root chmod +x $policy
    fi
    as_root apt-get update -qq
    as_root env DEBIAN_FRONTEND=noninteractive apt-get install -qq --no-install-recommends "$@" >/dev/null
    for package; do
        if has systemctl && [ -e "/lib/systemd/system/$package.service" ]; then
            as_root systemctl disable --quiet "$package"
        fi
    done
)

# from_debian PROGRAM:PACKAGE...
from_debian() {
    local pair missing=()
    for pair; do
        has "${pair%:*}" || missing+=("${pair#*:}")
    done
    [ ${#missing[@]} -eq 0 ] || apt_install "${missing[@]}"
}

# from_pypi NAME PATH_IN_VENV REQUIREMENT...
# bin/NAME is a script, because Python does not find its virtual environment through a symlink.
from_pypi() {
    local name=$1 program=$2 venv=$tools/$1
    shift 2
    [ ! -x "$tools/bin/$name" ] || return 0
    python3 -c 'import ensurepip' 2>/dev/null || apt_install python3-venv
    echo "Installing from PyPI: $*" >&2
    python3 -m venv --clear "$venv"
    "$venv/bin/pip" install --quiet --disable-pip-version-check --only-binary :all: "$@"
    program=$(compgen -G "$venv/$program")
    [ -x "$program" ] || chmod +x "$program"
    printf '#!/usr/bin/env bash\nexec %q "$@"\n' "$program" >"$tools/bin/$name"
    chmod +x "$tools/bin/$name"
}

# from_wheel NAME PATH_IN_WHEEL PYTHON_VERSION REQUIREMENT
# Takes one x86-64 program out of a wheel that is too old for this Python to install.
from_wheel() {
    local name=$1 folder=$tools/$1
    [ ! -x "$tools/bin/$name" ] || return 0
    python3 -c 'import ensurepip' 2>/dev/null || apt_install python3-venv
    echo "Downloading from PyPI: $4" >&2
    python3 -m venv --clear "$folder"
    "$folder/bin/pip" download --quiet --disable-pip-version-check --no-deps --only-binary :all: \
        --platform manylinux1_x86_64 --python-version "$3" --dest "$folder" "$4"
    python3 -m zipfile --extract "$folder"/*.whl "$folder"
    install "$folder/$2" "$tools/bin/$name"
    rm -rf "$folder"
}

# from_conda NAME PROGRAM PACKAGE
# Leaves bin/NAME missing if there is no micromamba.
from_conda() {
    if [ -x "$tools/bin/$1" ] || ! has micromamba; then return 0; fi
    echo "Installing from conda-forge: $3" >&2
    rm -rf "${tools:?}/$1"
    micromamba create --quiet --yes --prefix "$tools/$1" --override-channels --channel conda-forge "$3"
    ln -sfn "../$1/bin/$2" "$tools/bin/$1"
}
