//! Distributed training and collectives for candle.
