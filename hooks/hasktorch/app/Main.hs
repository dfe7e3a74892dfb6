-- | Multiplies a matrix by itself.
module Main (main) where

import Torch (asTensor, asValue, matmul)

main :: IO ()
main = do
  let matrix = asTensor ([[1, 2], [3, 4]] :: [[Float]])
  print (asValue (matmul matrix matrix) :: [[Float]])
