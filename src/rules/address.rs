//! Client addresses: parsing the forms that proxies write, and matching them against `cidr` ranges.
//!
//! Every spelling of one address or network parses to the same `IpNet`, with no host bits. A single
//! address is a network of full length. An IPv6 address that embeds a public IPv4 address (NAT64,
//! 6to4, Teredo) counts as that IPv4 client, so a tunnel does not give a client a second count.

use std::cmp::Reverse;
use std::collections::BTreeSet;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use hashbrown::HashMap;
use ipnet::{IpNet, Ipv6Net};

/// An IPv6 range whose addresses each embed an IPv4 address.
struct Tunnel {
    range: Ipv6Net,
    /// How many bits follow the IPv4 address.
    bits_after: u8,
    /// Whether the IPv4 address is stored with its bits flipped, as in Teredo.
    inverted: bool,
}

const fn tunnel(first_bits: u128, length: u8, bits_after: u8, inverted: bool) -> Tunnel {
    Tunnel {
        range: Ipv6Net::new_assert(Ipv6Addr::from_bits(first_bits), length),
        bits_after,
        inverted,
    }
}

/// `::ffff:0:0/96` is not listed: it is no tunnel, but how a dual-stack socket spells IPv4.
const TUNNELS: [Tunnel; 5] = [
    // NAT64 (RFC 6052), IPv4-compatible (RFC 4291) and IPv4-translated (RFC 2765).
    tunnel(0x0064_ff9b << 96, 96, 0, false),
    tunnel(0, 96, 0, false),
    tunnel(0xffff << 48, 96, 0, false),
    // 6to4 (RFC 3056) and Teredo (RFC 4380).
    tunnel(0x2002 << 112, 16, 80, false),
    tunnel(0x2001 << 112, 32, 0, true),
];

/// The client that a value names: `198.51.100.7:5001` and `64:ff9b::198.51.100.7` are both
/// `198.51.100.7/32`.
pub(crate) fn client_network(value: &[u8]) -> Option<IpNet> {
    let written = parse_as_written(value)?;
    Some(embedded_ipv4(written).unwrap_or(written))
}

/// The canonical text of the client that a value names. A single address has no `/length`.
pub(crate) fn canonical_address(value: &[u8]) -> Option<String> {
    let client = client_network(value)?;
    Some(if client.prefix_len() == client.max_prefix_len() {
        client.addr().to_string()
    } else {
        client.to_string()
    })
}

/// Reads a value without looking inside an IPv6 tunnel's address.
pub(super) fn parse_as_written(value: &[u8]) -> Option<IpNet> {
    let text = str::from_utf8(value).ok()?;
    if let Ok(address) = text.parse::<IpAddr>() {
        return Some(address.to_canonical().into());
    }
    // The `Forwarded` header quotes an address that has a port.
    let text = text.trim().trim_matches('"');
    if text.contains('/') {
        return parse_network(text).map(|network| network.trunc());
    }
    let without_port = text
        .rsplit_once(':')
        .filter(|(_, port)| is_port(port))
        .map(|(host, _)| host);
    // The whole text comes first: in `2001:db8::1:443`, the last group is not a port.
    Some(
        host(text)
            .or_else(|| host(without_port?))?
            .to_canonical()
            .into(),
    )
}

/// An address, perhaps in brackets, perhaps with a zone.
fn host(text: &str) -> Option<IpAddr> {
    let text = text
        .strip_prefix('[')
        .and_then(|rest| rest.strip_suffix(']'))
        .unwrap_or(text);
    let address = text
        .split_once('%')
        .filter(|(_, zone)| is_name(zone))
        .map_or(text, |(address, _)| address);
    address.parse().ok()
}

/// `Forwarded` may hide a port behind a name that starts with `_`.
fn is_port(text: &str) -> bool {
    text.parse::<u16>().is_ok() || text.strip_prefix('_').is_some_and(is_name)
}

fn is_name(text: &str) -> bool {
    !text.is_empty()
        && text
            .bytes()
            .all(|byte| byte.is_ascii_alphanumeric() || b"._-".contains(&byte))
}

/// The IPv4 client inside an IPv6 address. Tunnels carry only public addresses, so a private one is
/// left as IPv6: otherwise `2002:a00:1::` would pass for a host of an exempt 10.0.0.0/8.
pub(super) fn embedded_ipv4(written: IpNet) -> Option<IpNet> {
    let IpNet::V6(written) = written else {
        return None;
    };
    let tunnel = TUNNELS
        .iter()
        .find(|tunnel| tunnel.range.contains(&written))?;
    let bits = (written.addr().to_bits() >> tunnel.bits_after) as u32;
    let inner = Ipv4Addr::from_bits(if tunnel.inverted { !bits } else { bits });
    let is_whole = written.prefix_len() >= 128 - tunnel.bits_after;
    let is_local = inner.is_private()
        || inner.is_loopback()
        || inner.is_link_local()
        || inner.octets()[0] == 0;
    (is_whole && !is_local).then(|| IpAddr::V4(inner).into())
}

/// A range as an operator types it, or a single address. An IPv4-mapped range is IPv4, as the
/// addresses in it are.
pub(crate) fn parse_network(text: &str) -> Option<IpNet> {
    let (address, length) = text
        .split_once('/')
        .map_or((text, None), |(address, length)| (address, Some(length)));
    let address: IpAddr = address.parse().ok()?;
    let network = match length {
        Some(length) => IpNet::new(address, length.parse().ok()?).ok()?,
        None => IpNet::from(address),
    };
    match (address.to_canonical(), network.prefix_len().checked_sub(96)) {
        (v4 @ IpAddr::V4(_), Some(length)) => IpNet::new(v4, length).ok(),
        _ => Some(network),
    }
}

/// The `cidr` ranges of sibling nodes. The longest prefix wins, and a lookup costs one hash probe
/// for each prefix length in use.
#[derive(Debug, Default)]
pub(super) struct RangeTable {
    nodes: HashMap<IpNet, usize>,
    /// The prefix lengths in use, longest first, each with whether it is for IPv4.
    prefixes: BTreeSet<(bool, Reverse<u8>)>,
}

impl RangeTable {
    /// `network` must have no host bits.
    pub(super) fn insert(&mut self, network: IpNet, node: usize) {
        self.nodes.insert(network, node);
        self.prefixes
            .insert((network.addr().is_ipv4(), Reverse(network.prefix_len())));
    }

    pub(super) fn nodes(&self) -> impl Iterator<Item = usize> {
        self.nodes.values().copied()
    }

    /// A network matches the ranges that hold all of it. A tunnel's address is tried as its IPv4
    /// client first.
    pub(super) fn find(&self, value: &[u8]) -> Option<usize> {
        if self.nodes.is_empty() {
            return None;
        }
        let written = parse_as_written(value)?;
        embedded_ipv4(written)
            .and_then(|client| self.longest_match(client))
            .or_else(|| self.longest_match(written))
    }

    fn longest_match(&self, client: IpNet) -> Option<usize> {
        let address = client.addr();
        let longest = client.prefix_len();
        let mut prefixes = self
            .prefixes
            .iter()
            .filter(|(v4, Reverse(length))| *v4 == address.is_ipv4() && *length <= longest);
        prefixes.find_map(|(_, Reverse(length))| {
            self.nodes
                .get(&IpNet::new(address, *length).ok()?.trunc())
                .copied()
        })
    }
}
