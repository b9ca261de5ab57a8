//! Reads the variables in which remuda describes a Slurm job, and the lists that they hold.

use std::{
    env, fs,
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr},
    str::FromStr,
};

/// The limit on the names that one list of hosts may expand to.
const MAX_HOSTS: usize = 100_000;

/// A variable's value, or `None` if it is unset or does not parse.
pub fn variable<T: FromStr>(name: &str) -> Option<T> {
    env::var(name).ok()?.parse().ok()
}

/// The value that the job started with. Programs such as Snakemake unset Slurm's variables, and `srun`
/// must still know the job's nodes.
pub fn original(name: &str) -> Option<Vec<u8>> {
    let of_init = fs::read("/proc/1/environ").ok()?;
    let prefix = format!("{name}=");
    let mut pairs = of_init.split(|byte| *byte == 0);
    pairs.find_map(|pair| pair.strip_prefix(prefix.as_bytes())).map(<[u8]>::to_vec)
}

/// A variable that describes the job's allocation, even if the script has unset it.
pub fn of_allocation<T: FromStr>(name: &str) -> Result<T, String> {
    required(name).or_else(|error| from_init(name).ok_or(error))
}

/// The [`original`] value, or `None` if there is none or it does not parse.
pub fn from_init<T: FromStr>(name: &str) -> Option<T> {
    String::from_utf8(original(name)?).ok()?.parse().ok()
}

pub fn required<T: FromStr>(name: &str) -> Result<T, String> {
    variable(name).ok_or_else(|| format!("{name} is unset, or has been changed"))
}

/// The address at which each node of the job listens for steps, in the order of the nodes.
pub fn step_addresses() -> Result<Vec<SocketAddr>, String> {
    let list = required::<String>("REMUDA_STEP_PEERS")?;
    list.split(',').map(|peer| peer.parse().map_err(|_| format!("{peer} is no address"))).collect()
}

/// Where to listen in order to be reached at `address`, which may not be one that this node can bind.
pub fn bindable(mut address: SocketAddr) -> SocketAddr {
    match address.ip() {
        ip if ip.is_loopback() => {}
        IpAddr::V4(_) => address.set_ip(Ipv4Addr::UNSPECIFIED.into()),
        IpAddr::V6(_) => address.set_ip(Ipv6Addr::UNSPECIFIED.into()),
    }
    address
}

pub fn host_names(list: &str) -> Result<Vec<String>, String> {
    remuda_wire::hostlist::expand(list, MAX_HOSTS)
        .ok_or_else(|| format!("`{list}` is not a list of hosts"))
}

pub fn join<T: ToString>(items: impl IntoIterator<Item = T>, separator: &str) -> String {
    items.into_iter().map(|item| item.to_string()).collect::<Vec<_>>().join(separator)
}
