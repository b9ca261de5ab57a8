//! The server of PMI-1, through which the ranks of an MPICH program find each other under `srun`.
//!
//! A rank connects to `PMI_PORT`, and sends lines of `key=value` words. Anyone on the network can connect,
//! so each rank's `PMI_ID` is random, and counts only once.

use std::{
    collections::BTreeMap,
    fs::File,
    io::{self, BufRead, BufReader, Read, Write},
    net::{SocketAddr, TcpListener, TcpStream},
    process,
    sync::{Barrier, Mutex},
    time::Duration,
};

use super::environment::bindable;
use crate::{
    sessions::accept_all,
    system::{self, SIGTERM},
    threads::lock,
};

/// The variables by which a rank finds its server.
pub const PORT_VARIABLE: &str = "PMI_PORT";
pub const ID_VARIABLE: &str = "PMI_ID";

const MAX_VALUE_LENGTH: usize = 1024;
const MAX_LINE_LENGTH: u64 = 2048;
const MAX_VALUES_PER_RANK: usize = 1024;
/// Connections beyond one for each rank, so that a few strangers keep no rank out.
const SPARE_CONNECTIONS: usize = 64;
const GREETING_TIMEOUT: Duration = Duration::from_secs(10);

/// A server that is bound to its port, and does not answer yet.
pub struct Server {
    listener: TcpListener,
    /// Where the ranks connect.
    pub address: SocketAddr,
    /// Each rank's `PMI_ID`.
    pub ids: Vec<u32>,
    /// Each rank's node, as a position among the step's nodes.
    nodes: Vec<usize>,
}

/// What the ranks of one step share.
struct World {
    size: usize,
    /// The ranks that have not connected yet, by their ids.
    absent: Mutex<BTreeMap<u32, usize>>,
    values: Mutex<BTreeMap<String, String>>,
    barrier: Barrier,
}

/// Distinct numbers that fit C's `int`.
fn random_ids(count: usize) -> io::Result<Vec<u32>> {
    let mut random = BufReader::new(File::open("/dev/urandom")?);
    let mut ids = Vec::new();
    while ids.len() < count {
        let mut bytes = [0; 4];
        random.read_exact(&mut bytes)?;
        let id = u32::from_ne_bytes(bytes) >> 1;
        if !ids.contains(&id) {
            ids.push(id);
        }
    }
    Ok(ids)
}

/// Tells MPICH which ranks share a node, as blocks of `(first node, nodes, ranks on each)`.
fn process_mapping(nodes: &[usize]) -> String {
    let mut blocks: Vec<(usize, usize, usize)> = Vec::new();
    for ranks in nodes.chunk_by(|a, b| a == b) {
        match blocks.last_mut() {
            Some((first, count, each)) if *first + *count == ranks[0] && *each == ranks.len() => {
                *count += 1
            }
            _ => blocks.push((ranks[0], 1, ranks.len())),
        }
    }
    let blocks = blocks.iter().map(|(first, count, each)| format!(",({first},{count},{each})"));
    format!("(vector{})", blocks.collect::<String>())
}

/// The value of `key` among a line's words.
fn field<'a>(line: &'a str, key: &str) -> Option<&'a str> {
    line.split_whitespace().find_map(|word| word.strip_prefix(key)?.strip_prefix('='))
}

/// Returns `None` once the rank has closed its connection.
fn read_line(from: &mut impl BufRead) -> io::Result<Option<String>> {
    let mut line = String::new();
    from.take(MAX_LINE_LENGTH).read_line(&mut line)?;
    Ok(line.ends_with('\n').then_some(line))
}

impl World {
    fn put(&self, line: &str) -> Option<()> {
        let mut values = lock(&self.values);
        if values.len() >= self.size * MAX_VALUES_PER_RANK {
            return None;
        }
        values.insert(field(line, "key")?.to_owned(), field(line, "value")?.to_owned());
        Some(())
    }

    /// Returns `None` if the connection is to end. A rank then fails, and does not go on alone.
    fn answer(&self, line: &str) -> Option<String> {
        Some(match field(line, "cmd")? {
            "init" if field(line, "pmi_version") == Some("1") => {
                "cmd=response_to_init pmi_version=1 pmi_subversion=1 rc=0".to_owned()
            }
            "get_maxes" => {
                format!("cmd=maxes kvsname_max=256 keylen_max=64 vallen_max={MAX_VALUE_LENGTH}")
            }
            "get_appnum" => "cmd=appnum appnum=0".to_owned(),
            "get_my_kvsname" => format!("cmd=my_kvsname kvsname=step_{}", process::id()),
            "get_universe_size" => format!("cmd=universe_size size={}", self.size),
            "put" => match self.put(line) {
                Some(()) => "cmd=put_result rc=0 msg=success".to_owned(),
                None => "cmd=put_result rc=-1 msg=refused".to_owned(),
            },
            "get" => match lock(&self.values).get(field(line, "key")?) {
                Some(value) => format!("cmd=get_result rc=0 msg=success value={value}"),
                None => "cmd=get_result rc=-1 msg=key_not_found".to_owned(),
            },
            "barrier_in" => {
                self.barrier.wait();
                "cmd=barrier_out".to_owned()
            }
            "finalize" => "cmd=finalize_ack".to_owned(),
            "abort" => {
                // `srun` passes its own signals on to every task.
                system::send(process::id(), SIGTERM);
                return None;
            }
            _ => return None,
        })
    }

    fn serve(&self, mut socket: TcpStream) -> io::Result<()> {
        let mut reader = BufReader::new(socket.try_clone()?);
        socket.set_read_timeout(Some(GREETING_TIMEOUT))?;
        let greeting = read_line(&mut reader)?.unwrap_or_default();
        let id = field(&greeting, "pmiid").and_then(|id| id.parse().ok());
        let Some(rank) = id.and_then(|id| lock(&self.absent).remove(&id)) else { return Ok(()) };
        socket.set_read_timeout(None)?;
        socket.set_nodelay(true)?;
        let size = self.size;
        let welcome =
            format!("cmd=initack\ncmd=set size={size}\ncmd=set rank={rank}\ncmd=set debug=0\n");
        socket.write_all(welcome.as_bytes())?;
        while let Some(line) = read_line(&mut reader)?
            && let Some(answer) = self.answer(&line)
        {
            socket.write_all(format!("{answer}\n").as_bytes())?;
        }
        Ok(())
    }
}

impl Server {
    /// `own` is an address of this node's. `nodes` has each rank's node.
    pub fn bind(own: SocketAddr, nodes: Vec<usize>) -> io::Result<Self> {
        let listener = TcpListener::bind((bindable(own).ip(), 0))?;
        let address = SocketAddr::new(own.ip(), listener.local_addr()?.port());
        Ok(Self { listener, address, ids: random_ids(nodes.len())?, nodes })
    }

    /// Answers in the background. Its threads must start with all signals blocked.
    pub fn start(self) -> io::Result<()> {
        let size = self.ids.len();
        let mapping = process_mapping(&self.nodes);
        let mut values = BTreeMap::new();
        // Without the mapping, MPICH compares the ranks' host names.
        if mapping.len() < MAX_VALUE_LENGTH {
            values.insert("PMI_process_mapping".to_owned(), mapping);
        }
        let world = World {
            size,
            absent: Mutex::new(self.ids.into_iter().zip(0..).collect()),
            values: Mutex::new(values),
            barrier: Barrier::new(size),
        };
        let listener = self.listener;
        accept_all(
            size + SPARE_CONNECTIONS,
            move || listener.accept(),
            move |(socket, _)| world.serve(socket),
        )
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_mapping_joins_nodes_that_have_as_many_ranks() {
        assert_eq!(process_mapping(&[0, 0, 1, 1, 2]), "(vector,(0,2,2),(2,1,1))");
        assert_eq!(process_mapping(&[0, 1, 0, 1]), "(vector,(0,2,1),(0,2,1))");
    }

    #[test]
    fn ranks_exchange_values_and_an_id_counts_only_once() {
        let server = Server::bind("127.0.0.1:0".parse().unwrap(), vec![0, 1]).unwrap();
        let address = server.address;
        let ids = server.ids.clone();
        server.start().unwrap();
        let send = |id: u32, lines: &str| {
            let mut socket = TcpStream::connect(address).unwrap();
            socket.write_all(format!("cmd=initack pmiid={id}\n{lines}").as_bytes()).unwrap();
            socket.shutdown(std::net::Shutdown::Write).unwrap();
            socket
        };
        let answers = |socket| io::read_to_string(socket).unwrap();
        let second = send(ids[1], "cmd=barrier_in\ncmd=get kvsname=x key=card\n");
        let first = send(ids[0], "cmd=put kvsname=x key=card value=a=b\ncmd=barrier_in\n");
        assert!(answers(first).contains("cmd=set size=2\ncmd=set rank=0\n"));
        assert!(
            answers(second)
                .ends_with("cmd=barrier_out\ncmd=get_result rc=0 msg=success value=a=b\n")
        );
        assert_eq!(answers(send(ids[0], "")), "");
    }
}
