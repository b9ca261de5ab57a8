//! The firewall of a private network. It is installed in the task's own network namespace, so it
//! leaves the node's rules alone and ends with the container. In the syntax of `nft`, it is:
//!
//! ```text
//! table inet remuda {
//!     chain input {
//!         type filter hook input priority 0; policy drop;
//!         iif "lo" accept
//!         ct state established,related accept
//!         icmpv6 type 130-136 accept
//!     }
//! }
//! ```
//!
//! The rules go to the kernel over netlink, so a node needs no `nft` program. The numbers are those of
//! `linux/netfilter/nf_tables.h`.

use std::io::{self, Read, Write};

use crate::system;

const TABLE: &str = "remuda";
const CHAIN: &str = "input";

const NLMSG_ERROR: u16 = 2;
const NFNL_MSG_BATCH_BEGIN: u16 = 16;
const NFNL_MSG_BATCH_END: u16 = 17;
const NFNL_SUBSYS_NFTABLES: u16 = 10;
const NFT_MSG_NEWTABLE: u16 = NFNL_SUBSYS_NFTABLES << 8;
const NFT_MSG_NEWCHAIN: u16 = NFT_MSG_NEWTABLE + 3;
const NFT_MSG_NEWRULE: u16 = NFT_MSG_NEWTABLE + 6;
const NLM_F_REQUEST: u16 = 0x1;
const NLM_F_ACK: u16 = 0x4;
const NLM_F_CREATE: u16 = 0x400;
const NLM_F_APPEND: u16 = 0x800;
const NLA_F_NESTED: u16 = 0x8000;
const HEADER_LENGTH: usize = 16;

const NFPROTO_INET: u8 = 1;
const NF_INET_LOCAL_IN: u32 = 1;
const NF_DROP: u32 = 0;
const NF_ACCEPT: u32 = 1;
const NFT_REG_VERDICT: u32 = 0;
/// The register that each rule loads its value into.
const NFT_REG_1: u32 = 1;
const NFT_META_IIF: u32 = 4;
const NFT_META_L4PROTO: u32 = 16;
const NFT_CT_STATE: u32 = 0;
const NFT_PAYLOAD_TRANSPORT_HEADER: u32 = 2;

const LOOPBACK_INDEX: u32 = 1;
const STATE_ESTABLISHED: u32 = 1 << 1;
const STATE_RELATED: u32 = 1 << 2;
const PROTOCOL_ICMPV6: u8 = 58;
/// IPv6 finds its neighbours and routers with the ICMP types from here to [`LAST_DISCOVERY_TYPE`].
const FIRST_DISCOVERY_TYPE: u8 = 130;
const LAST_DISCOVERY_TYPE: u8 = 136;

/// `enum nft_cmp_ops`.
#[derive(Clone, Copy)]
enum Comparison {
    Equal = 0,
    NotEqual = 1,
    AtMost = 3,
    AtLeast = 5,
}

/// A netlink attribute, as it is sent.
type Attribute = Vec<u8>;

fn attribute(kind: u16, payload: &[u8]) -> Attribute {
    let length = 4 + payload.len() as u16;
    let mut bytes = [&length.to_ne_bytes(), &kind.to_ne_bytes(), payload].concat();
    bytes.resize(bytes.len().next_multiple_of(4), 0);
    bytes
}

fn number(kind: u16, value: u32) -> Attribute {
    attribute(kind, &value.to_be_bytes())
}

fn text(kind: u16, value: &str) -> Attribute {
    attribute(kind, format!("{value}\0").as_bytes())
}

fn nested(kind: u16, members: &[Attribute]) -> Attribute {
    attribute(kind | NLA_F_NESTED, &members.concat())
}

/// A constant that a register's content is combined with.
fn data(kind: u16, value: &[u8]) -> Attribute {
    const NFTA_DATA_VALUE: u16 = 1;
    nested(kind, &[attribute(NFTA_DATA_VALUE, value)])
}

fn expression(name: &str, arguments: &[Attribute]) -> Attribute {
    const NFTA_LIST_ELEM: u16 = 1;
    const NFTA_EXPR_NAME: u16 = 1;
    const NFTA_EXPR_DATA: u16 = 2;
    nested(NFTA_LIST_ELEM, &[text(NFTA_EXPR_NAME, name), nested(NFTA_EXPR_DATA, arguments)])
}

/// Loads a fact about the packet (`meta`) or about its connection (`ct`).
fn load(source: &str, key: u32) -> Attribute {
    const DREG: u16 = 1;
    const KEY: u16 = 2;
    expression(source, &[number(DREG, NFT_REG_1), number(KEY, key)])
}

fn load_icmp_type() -> Attribute {
    const DREG: u16 = 1;
    const BASE: u16 = 2;
    const OFFSET: u16 = 3;
    const LEN: u16 = 4;
    let base = number(BASE, NFT_PAYLOAD_TRANSPORT_HEADER);
    expression("payload", &[number(DREG, NFT_REG_1), base, number(OFFSET, 0), number(LEN, 1)])
}

fn keep_bits(mask: u32) -> Attribute {
    const SREG: u16 = 1;
    const DREG: u16 = 2;
    const LEN: u16 = 3;
    const MASK: u16 = 4;
    const XOR: u16 = 5;
    let arguments = [
        number(SREG, NFT_REG_1),
        number(DREG, NFT_REG_1),
        number(LEN, 4),
        data(MASK, &mask.to_ne_bytes()),
        data(XOR, &[0; 4]),
    ];
    expression("bitwise", &arguments)
}

fn compare(comparison: Comparison, value: &[u8]) -> Attribute {
    const SREG: u16 = 1;
    const OP: u16 = 2;
    const DATA: u16 = 3;
    expression("cmp", &[number(SREG, NFT_REG_1), number(OP, comparison as u32), data(DATA, value)])
}

fn accept() -> Attribute {
    const DREG: u16 = 1;
    const DATA: u16 = 2;
    const NFTA_DATA_VERDICT: u16 = 2;
    const NFTA_VERDICT_CODE: u16 = 1;
    let verdict = nested(NFTA_DATA_VERDICT, &[number(NFTA_VERDICT_CODE, NF_ACCEPT)]);
    expression("immediate", &[number(DREG, NFT_REG_VERDICT), nested(DATA, &[verdict])])
}

fn message(kind: u16, flags: u16, attributes: &[Attribute]) -> Vec<u8> {
    // `struct nfgenmsg`: the family, a version, and the subsystem that a batch is for.
    let mut body = vec![NFPROTO_INET, 0];
    body.extend(NFNL_SUBSYS_NFTABLES.to_be_bytes());
    body.extend(attributes.concat());

    let mut bytes = Vec::from(((HEADER_LENGTH + body.len()) as u32).to_ne_bytes());
    bytes.extend(kind.to_ne_bytes());
    bytes.extend((NLM_F_REQUEST | flags).to_ne_bytes());
    // The sequence number and the sender's port are left at 0.
    bytes.resize(HEADER_LENGTH, 0);
    bytes.extend(body);
    bytes
}

fn new_table() -> Vec<u8> {
    const NFTA_TABLE_NAME: u16 = 1;
    message(NFT_MSG_NEWTABLE, NLM_F_CREATE, &[text(NFTA_TABLE_NAME, TABLE)])
}

fn new_chain() -> Vec<u8> {
    const NFTA_CHAIN_TABLE: u16 = 1;
    const NFTA_CHAIN_NAME: u16 = 3;
    const NFTA_CHAIN_HOOK: u16 = 4;
    const NFTA_CHAIN_POLICY: u16 = 5;
    const NFTA_CHAIN_TYPE: u16 = 7;
    const NFTA_HOOK_HOOKNUM: u16 = 1;
    const NFTA_HOOK_PRIORITY: u16 = 2;
    let hook = [number(NFTA_HOOK_HOOKNUM, NF_INET_LOCAL_IN), number(NFTA_HOOK_PRIORITY, 0)];
    let attributes = [
        text(NFTA_CHAIN_TABLE, TABLE),
        text(NFTA_CHAIN_NAME, CHAIN),
        text(NFTA_CHAIN_TYPE, "filter"),
        nested(NFTA_CHAIN_HOOK, &hook),
        number(NFTA_CHAIN_POLICY, NF_DROP),
    ];
    message(NFT_MSG_NEWCHAIN, NLM_F_CREATE, &attributes)
}

fn new_rule(flags: u16, expressions: &[Attribute]) -> Vec<u8> {
    const NFTA_RULE_TABLE: u16 = 1;
    const NFTA_RULE_CHAIN: u16 = 2;
    const NFTA_RULE_EXPRESSIONS: u16 = 4;
    let attributes = [
        text(NFTA_RULE_TABLE, TABLE),
        text(NFTA_RULE_CHAIN, CHAIN),
        nested(NFTA_RULE_EXPRESSIONS, expressions),
    ];
    message(NFT_MSG_NEWRULE, NLM_F_CREATE | NLM_F_APPEND | flags, &attributes)
}

/// The kernel applies all of a batch or none of it. Only the last rule asks for an acknowledgement, so
/// the first reply is either an error or the success of the whole.
fn batch() -> Vec<u8> {
    let from_itself = [
        load("meta", NFT_META_IIF),
        compare(Comparison::Equal, &LOOPBACK_INDEX.to_ne_bytes()),
        accept(),
    ];
    let replies = [
        load("ct", NFT_CT_STATE),
        keep_bits(STATE_ESTABLISHED | STATE_RELATED),
        compare(Comparison::NotEqual, &[0; 4]),
        accept(),
    ];
    let neighbour_discovery = [
        load("meta", NFT_META_L4PROTO),
        compare(Comparison::Equal, &[PROTOCOL_ICMPV6]),
        load_icmp_type(),
        compare(Comparison::AtLeast, &[FIRST_DISCOVERY_TYPE]),
        compare(Comparison::AtMost, &[LAST_DISCOVERY_TYPE]),
        accept(),
    ];
    let messages = [
        message(NFNL_MSG_BATCH_BEGIN, 0, &[]),
        new_table(),
        new_chain(),
        new_rule(0, &from_itself),
        new_rule(0, &replies),
        new_rule(NLM_F_ACK, &neighbour_discovery),
        message(NFNL_MSG_BATCH_END, 0, &[]),
    ];
    messages.concat()
}

/// The error number in an acknowledgement, which is 0 for a success.
fn error_number(reply: &[u8]) -> Option<i32> {
    let kind = u16::from_ne_bytes(*reply.get(4..)?.first_chunk()?);
    let negated = i32::from_ne_bytes(*reply.get(HEADER_LENGTH..)?.first_chunk()?);
    (kind == NLMSG_ERROR).then_some(-negated)
}

/// Installs the firewall in this process's network namespace. A second call only repeats the rules.
pub fn install() -> io::Result<()> {
    let mut socket = system::open_netfilter()?;
    socket.write_all(&batch())?;
    let mut reply = [0; 4096];
    let length = socket.read(&mut reply)?;
    match error_number(&reply[..length]) {
        Some(0) => Ok(()),
        Some(number) => {
            let cause = io::Error::from_raw_os_error(number);
            Err(io::Error::other(format!("nf_tables has refused the rules: {cause}")))
        }
        None => Err(io::Error::other("nf_tables has not acknowledged the rules")),
    }
}
