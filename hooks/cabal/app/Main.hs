-- | Trains a two-layer network, saves its parameters, and checks that they load back exactly.
module Main (main) where

import Control.Monad
import System.Exit (exitFailure)
import Text.Printf (printf)
import Torch

main :: IO ()
main = do
  results <- mapM train [Float32, BFloat16]
  cuda <- hasCuda
  putStrLn ("CUDA is " ++ if cuda then "linked" else "not linked")
  unless (and results) exitFailure

train :: Precision -> IO Bool
train precision = do
  seed 0
  inputs <- randomData precision 64 4
  targets <- join (linear <$> randomData precision 4 1 <*> randomData precision 1 1 <*> pure inputs)
  parameters@[w1, w2, b1, b2] <- mapM (uncurry (parameter precision)) [(4, 16), (16, 1), (1, 16), (1, 1)]
  optimiser <- adamW 0.02 0.01 [w1, w2] [b1, b2]
  losses <- replicateM 100 $ do
    loss <- linear w1 b1 inputs >>= tanhOf >>= linear w2 b2 >>= meanSquaredError targets
    step optimiser loss
    item loss

  let path = show precision ++ ".pt"
  save path parameters
  loaded <- load path (length parameters)
  rows <- join (same <$> selectRows [3, 0] w1 <*> selectRows [3, 0] (head loaded))
  exact <- and . (rows :) <$> zipWithM same parameters loaded
  printf "%s: loss %.4f -> %.4f, round trip %s\n" (show precision) (head losses) (last losses) (if exact then "exact" else "WRONG")
  pure (exact && last losses < head losses / 10)
