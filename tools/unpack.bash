# shellcheck shell=bash
# Debian packages, unpacked and not installed. For scripts that set nullglob, and $job to a scratch folder.

# unpack SUITE ARCH PACKAGE...: the packages and all that they depend on, into $job/new.
# Leaves $apt as an apt-get with its own state and no hooks, so the system's is untouched.
unpack() {
    : "${job:?}"
    mirror=$(sed -nE 's#^(URIs:|deb)( +\[.*\])? +([^ ]+/debian)/?( .*)?$#\3#p' /dev/null \
        /etc/apt/sources.lis[t] /etc/apt/sources.list.d/*.{sources,list} | sed -n 1p)
    [[ $mirror ]] || { echo "no Debian mirror in apt's sources" >&2 && return 1; }
    printf 'deb [signed-by=/usr/share/keyrings/debian-archive-keyring.gpg] %s %s main\n' \
        "$mirror" "${1%-backports}" "$mirror" "$1" | uniq >"$job/sources.list"
    printf '#clear %s;\n' APT::Update Acquire::IndexTargets::deb::DEP-11 >"$job/apt.conf"
    mkdir -p "$job"/{lists,apt/archives}/partial "$job"/new/usr/{bin,lib}
    ln -s usr/{bin,lib} "$job/new"
    apt=(apt-get -qq -y -t "$1" -c "$job/apt.conf" -oDebug::NoLocking=1 -oAPT::Sandbox::User="$(id -un)"
        -oDir::Etc::{sourcelist="$job/sources.list",sourceparts=/dev/null} -oAcquire::Languages=none
        -oDir::State::{lists="$job/lists",status=/dev/null} -oDir::Cache="$job/apt"
        -oAPT::{Architecture,Architectures}"=$2" --no-install-recommends)
    "${apt[@]}" update --error-on=any
    "${apt[@]}" install --download-only "${@:3}"
    for deb in "$job"/apt/archives/*.deb; do
        dpkg-deb --fsys-tarfile "$deb" | tar -x --keep-directory-symlink -C "$job/new"
        rm "$deb"
    done
}
