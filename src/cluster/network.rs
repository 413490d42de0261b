//! The cluster's network: one shared loopback, or a bridge on the head with a veth link to each host.

use super::{HEAD, Options, OrCannot, Result, Software, hosts};
use std::io::Write;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::process::{Command, Stdio};

/// What every separate host calls its link to the others. On the head it is the bridge.
pub const INTERFACE: &str = "eth0";

/// Every host with its address.
fn addresses(options: &Options) -> impl Iterator<Item = (String, IpAddr)> {
    let names = [HEAD.to_owned()].into_iter().chain(options.other_hosts());
    names.zip(0u16..).map(|(name, index)| {
        let (high, low) = ((index / 200) as u8, (index % 200) as u8 + 1);
        let address = match (options.separate_hosts, options.ipv6) {
            (true, true) => Ipv6Addr::new(0xfd00, 0, 0, 0, 0, 0, 0, index + 1).into(),
            (true, false) => Ipv4Addr::new(10, 0, high, low).into(),
            (false, _) => Ipv4Addr::new(127, 0, high, low).into(),
        };
        (name, address)
    })
}

pub fn hosts_file(options: &Options) -> String {
    let lines = addresses(options).map(|(name, address)| format!("{address} {name}\n"));
    lines.chain(["127.0.0.1 localhost\n".into()]).collect()
}

pub fn connect(options: &Options, software: &Software) -> Result<()> {
    if !options.separate_hosts {
        // With 127.0.0.1 alone, glibc takes IPv4 to be unconfigured and resolves no name for Slurm.
        return ip(software, "link set lo up\naddress add 127.0.0.2/8 dev lo\n");
    }
    let bring_up = |host: &str| {
        let own = addresses(options).filter(|(name, _)| name == host);
        let own = own.map(|(_, address)| match address {
            IpAddr::V4(_) => format!("address add {address}/16 dev {INTERFACE}\n"),
            // No link-local address: MPI would pick it, and cannot bind it for the first second.
            IpAddr::V6(_) => format!(
                "link set {INTERFACE} addrgenmode none\n\
                 address add {address}/64 dev {INTERFACE} nodad\n"
            ),
        });
        own.collect::<String>() + &format!("link set lo up\nlink set {INTERFACE} up\n")
    };
    let others = options.other_hosts();
    hosts::on_each(&others, |host| {
        let link = format!("link add name {INTERFACE} type veth peer name to-{host} netns 1\n");
        ip(software, &(link + &bring_up(host)))
    })?;
    let mut script = format!("link add name {INTERFACE} type bridge mcast_snooping 0\n");
    script.extend(others.iter().map(|host| format!("link set to-{host} master {INTERFACE} up\n")));
    ip(software, &(script + &bring_up(HEAD)))
}

fn ip(software: &Software, script: &str) -> Result<()> {
    let run = || {
        let mut command = Command::new(&software.ip);
        command.args(["-batch", "-"]).stdin(Stdio::piped()).stderr(Stdio::piped());
        let mut child = command.spawn()?;
        // If ip stops reading, its own words say why.
        let _ = child.stdin.take().map(|mut input| input.write_all(script.as_bytes()));
        child.wait_with_output()
    };
    let output = run().or_cannot(format!("run {}", software.ip.display()))?;
    let complaint = String::from_utf8_lossy(&output.stderr);
    output.status.success().then_some(()).ok_or(complaint.trim()).or_cannot("set up the network")
}
