//! Address ranges, of which the longest prefix wins. A lookup costs one probe for each prefix length in use.

use std::cmp::Reverse;
use std::collections::BTreeSet;
use std::net::IpAddr;

use hashbrown::HashMap;
use ipnet::IpNet;

use super::rule::parse_address;

#[derive(Debug, Default)]
pub(super) struct Networks {
    nodes: HashMap<IpNet, usize>,
    /// Whether it is IPv4, and the length.
    prefixes: BTreeSet<(bool, Reverse<u8>)>,
}

impl Networks {
    /// `network` must have no host bits.
    pub(super) fn insert(&mut self, network: IpNet, node: usize) {
        self.nodes.insert(network, node);
        self.prefixes.insert((network.addr().is_ipv4(), Reverse(network.prefix_len())));
    }

    pub(super) fn nodes(&self) -> impl Iterator<Item = usize> {
        self.nodes.values().copied()
    }

    pub(super) fn find(&self, value: &[u8]) -> Option<usize> {
        if self.nodes.is_empty() {
            return None;
        }
        let address = parse_address(value)?;
        let mut prefixes = self.prefixes.iter().filter(|(v4, _)| *v4 == address.is_ipv4());
        prefixes.find_map(|(_, Reverse(length))| self.nodes.get(&IpNet::new(address, *length).ok()?.trunc()).copied())
    }
}

/// A range, or a single address. An IPv4-mapped range is IPv4, as the addresses in it are.
pub(super) fn parse_network(text: &str) -> Option<IpNet> {
    let (address, length) = text.split_once('/').map_or((text, None), |(address, length)| (address, Some(length)));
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
