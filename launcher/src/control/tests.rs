//! Damaged messages are fed to the readers of every kind of message.

use std::net::Ipv6Addr;

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::Index;

use super::*;
use crate::nodes::{NodeEvent, SharedOptions};
use crate::rendezvous::Hello;

/// Reads one message, and frames it again.
type Reader = fn(&[u8]) -> io::Result<Vec<u8>>;

/// Also checks that the blocking reader and the async one agree.
fn reread<T: Encode + Decode<()>>(bytes: &[u8]) -> io::Result<Vec<u8>> {
    let runtime = tokio::runtime::Builder::new_current_thread().build()?;
    let other = runtime.block_on(read_async::<T>(&mut &*bytes, MESSAGE_BYTES));
    let framed = read::<T>(&mut &*bytes).and_then(|message| frame(&message));
    assert_eq!(framed.as_ref().ok(), other.and_then(|message| frame(&message)).ok().as_ref());
    framed
}

/// A framed message of any kind, with its reader.
fn messages() -> impl Strategy<Value = (Vec<u8>, Reader)> {
    fn case<T: Encode + Decode<()>>(message: T) -> (Vec<u8>, Reader) {
        (frame(&message).unwrap(), reread::<T>)
    }
    any::<(Index, String, Vec<u8>, usize)>().prop_map(|(which, text, bytes, number)| {
        let address = SocketAddr::from((Ipv6Addr::LOCALHOST, number as u16));
        let start = Start {
            command: vec![bytes.clone(), Vec::new()],
            environment: vec![(text.clone(), text.clone())],
            ranks_on_host: number,
            timeout: Duration::from_nanos(number as u64),
        };
        let hello = ([1_u8; 16], [2_u8; 32], 3_u32, Role::Node, number);
        let all = [
            case(Order::Start(start)),
            case(Order::Refused(text.clone())),
            case(Order::Welcome { size: number, transport: Transport::Shm(text.clone().into()) }),
            case(Order::Peers(vec![address; 3])),
            case(Order::Stop),
            case(Report::Output(Stream::Stderr, bytes)),
            case(Report::Ended(Ending::NotStarted(text.clone()))),
            case(NodeEvent::Ended(number, Ending::Lost(text))),
            case(NodeEvent::StartDaemon(number.to_le_bytes().into())),
            case(NodeEvent::Listening(number, address)),
            (case(hello).0, reread::<Hello>),
            (case(([number; 3], 7_u32, true)).0, reread::<SharedOptions>),
        ];
        which.get(&all).clone()
    })
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 2000, failure_persistence: None, ..Default::default() })]

    #[test]
    fn a_message_reads_back_and_no_part_of_it_does((bytes, read) in messages(), end: Index) {
        prop_assert_eq!(&read(&bytes)?, &bytes);
        prop_assert!(read(&bytes[..end.index(bytes.len())]).is_err());
    }

    #[test]
    fn an_altered_byte_is_an_error((mut bytes, read) in messages(), at: Index, bits in 1_u8..) {
        *at.get_mut(&mut bytes) ^= bits;
        prop_assert!(read(&bytes).is_err());
    }

    /// With a fitting checksum, the damage reaches the decoder.
    #[test]
    fn any_body_is_an_error_or_a_message_no_longer_than_itself(
        (bytes, read) in messages(),
        at: Index,
        dropped in 0_usize..4,
        noise in vec(prop_oneof![any::<u8>(), 251_u8..], 0..12),
    ) {
        let mut body = bytes[HEADER_BYTES..].to_vec();
        let at = at.index(body.len());
        body.splice(at..body.len().min(at + dropped), noise);
        let damaged = wrap(&body)?;
        if let Ok(understood) = read(&damaged) {
            prop_assert!(understood.len() <= damaged.len());
        }
    }
}

#[test]
fn lengths_are_bounded_outside_and_inside_a_message() {
    let error = read::<Report>(&mut &[u8::MAX; HEADER_BYTES][..]).unwrap_err();
    assert!(error.to_string().contains("is over"), "{error}");
    let output_of_a_terabyte = frame(&(0_u32, 0_u32, 1_u64 << 40)).unwrap();
    let error = read::<Report>(&mut &output_of_a_terabyte[..]).unwrap_err();
    assert!(error.to_string().contains("Limit"), "{error}");
}
