//! A client's address, in the forms that proxies and load balancers write.
//!
//! Every spelling of one address or network reads as the same `IpNet`, with no host bits. An address is the network
//! of its full length.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use ipnet::{IpNet, Ipv6Net};

/// An IPv6 range whose addresses each stand for an IPv4 client.
struct Carrier {
    range: Ipv6Net,
    /// How many bits follow the IPv4 address.
    bits_after: u8,
    inverted: bool,
}

const fn carrier(first_bits: u128, length: u8, bits_after: u8, inverted: bool) -> Carrier {
    Carrier {
        range: Ipv6Net::new_assert(Ipv6Addr::from_bits(first_bits), length),
        bits_after,
        inverted,
    }
}

/// Besides `::ffff:0:0/96`, which is only how a dual-stack socket spells IPv4.
const CARRIERS: [Carrier; 5] = [
    // NAT64 (RFC 6052), IPv4-compatible (RFC 4291) and IPv4-translated (RFC 2765).
    carrier(0x0064_ff9b << 96, 96, 0, false),
    carrier(0, 96, 0, false),
    carrier(0xffff << 48, 96, 0, false),
    // 6to4 (RFC 3056) and Teredo (RFC 4380).
    carrier(0x2002 << 112, 16, 80, false),
    carrier(0x2001 << 112, 32, 0, true),
];

/// The client that a value names: `198.51.100.7:5001` and `64:ff9b::198.51.100.7` are both `198.51.100.7/32`.
pub(crate) fn client_network(value: &[u8]) -> Option<IpNet> {
    let written = as_written(value)?;
    Some(carried(written).unwrap_or(written))
}

/// The one text of the client that a value names. Only a network has a length in it.
pub(crate) fn canonical_address(value: &[u8]) -> Option<String> {
    let client = client_network(value)?;
    Some(if client.prefix_len() == client.max_prefix_len() {
        client.addr().to_string()
    } else {
        client.to_string()
    })
}

/// Reads a value without looking inside an IPv6 tunnel's address.
pub(super) fn as_written(value: &[u8]) -> Option<IpNet> {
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

/// The IPv4 client inside an IPv6 address. Tunnels carry only public addresses, so a private one is left as IPv6:
/// otherwise `2002:a00:1::` would pass for a host of an exempt 10.0.0.0/8.
pub(super) fn carried(written: IpNet) -> Option<IpNet> {
    let IpNet::V6(written) = written else {
        return None;
    };
    let carrier = CARRIERS
        .iter()
        .find(|carrier| carrier.range.contains(&written))?;
    let bits = (written.addr().to_bits() >> carrier.bits_after) as u32;
    let inner = Ipv4Addr::from_bits(if carrier.inverted { !bits } else { bits });
    let is_whole = written.prefix_len() >= 128 - carrier.bits_after;
    let is_local = inner.is_private()
        || inner.is_loopback()
        || inner.is_link_local()
        || inner.octets()[0] == 0;
    (is_whole && !is_local).then(|| IpAddr::V4(inner).into())
}

/// A range as an operator types it, or a single address. An IPv4-mapped range is IPv4, as the addresses in it are.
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
