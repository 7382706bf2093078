//! The sink adapter.

use futures_util::{FutureExt, SinkExt, StreamExt, sink, stream};
use tokio::io::duplex;
use tokio_shaper::test::Timeline;
use tokio_shaper::{ShapeSinkExt, ShapeStreamExt};
use tokio_util::codec::{Framed, LinesCodec};

use test_support::paused::*;

#[tokio::test(start_paused = true)]
async fn sink_flush_and_close_lose_no_items() {
    let mut sink = Vec::new().throttled_sink_by(new_drained_bucket(10, 10), |&cost| cost);
    sink.feed(5).await.unwrap();
    assert_eq!(measure_duration(sink.flush()).await, ms(500));
    assert_eq!(sink.get_ref().len(), 1);
    assert!(sink.send(30).now_or_never().is_none());
    sink.feed(0).await.unwrap();
    sink.feed(1).await.unwrap();
    sink.close().await.unwrap();
    assert_eq!(sink.into_parts(), (vec![5, 30, 0, 1], None));
}

#[tokio::test(start_paused = true)]
async fn sink_returns_buffered_item_and_does_not_charge_failed_send() {
    let mut sink = Vec::new().throttled_sink(new_drained_bucket(1, 1));
    assert!(sink.send("kept").now_or_never().is_none());
    assert_eq!(sink.into_parts(), (vec![], Some("kept")));

    let limiter = new_bucket(1, 5);
    let socket = Framed::new(
        duplex(8).0,
        tokio_util::codec::LengthDelimitedCodec::builder().max_frame_length(1).new_codec(),
    );
    assert!(socket.throttled_sink(limiter.clone()).send(bytes::Bytes::from("long")).await.is_err());
    assert_eq!(limiter.available(), 5);
    assert_eq!(sink::drain().throttled_sink(limiter).send(()).await, Ok(()));
}

#[tokio::test(start_paused = true)]
async fn framed_is_throttled_in_both_directions_and_adapter_orders_without_burst() {
    let (client, server) = duplex(4_096);
    let client =
        Framed::new(client, LinesCodec::new()).throttled_sink(new_bucket(10, 1)).throttled(new_bucket(4, 1));
    let server = Framed::new(server, LinesCodec::new())
        .throttled(new_bucket(1_000, 9))
        .throttled_sink(new_bucket(1_000, 9));
    let (mut client_sink, client_stream) = client.split();
    let (mut server_sink, server_stream) = server.split();
    let lines = || stream::iter(0..4).map(|index| Ok(index.to_string()));
    let client_timeline = Timeline::new();
    let server_timeline = Timeline::new();
    let mut client_lines = lines();
    let mut server_lines = lines();
    let (client_result, server_result, client_received, server_received) = tokio::join!(
        client_sink.send_all(&mut client_lines),
        server_sink.send_all(&mut server_lines),
        client_timeline.watch(client_stream).take(4).map(Result::unwrap).collect::<String>(),
        server_timeline.watch(server_stream).take(4).map(Result::unwrap).collect::<String>(),
    );
    client_result.unwrap();
    server_result.unwrap();
    assert_eq!([client_received, server_received], ["0123", "0123"]);
    assert_eq!(
        [event_times_ms(&server_timeline), event_times_ms(&client_timeline)],
        [[0, 100, 200, 300], [0, 250, 500, 750]]
    );
}
