-- | Bindings to cbits/shim.cpp, which stands where hasktorch's libtorch-ffi would.
module Torch
  ( Tensor, Precision (..), seed, hasCuda, randomData, parameter, linear, tanhOf, meanSquaredError
  , selectRows, item, same, adamW, step, save, load
  ) where

import Control.Monad ((>=>))
import Foreign
import Foreign.C

data CTensor
data COptimiser
type Raw = Ptr CTensor
type Tensor = ForeignPtr CTensor
data Precision = Float32 | BFloat16 deriving (Eq, Show)

foreign import ccall "shim_seed" seed :: CInt -> IO ()
foreign import ccall "shim_has_cuda" cHasCuda :: IO CInt
foreign import ccall "&shim_free" cFree :: FinalizerPtr CTensor
foreign import ccall "shim_random" cRandom :: CInt -> CInt -> CInt -> CInt -> IO Raw
foreign import ccall "shim_linear" cLinear :: Raw -> Raw -> Raw -> IO Raw
foreign import ccall "shim_tanh" cTanh :: Raw -> IO Raw
foreign import ccall "shim_mse" cMse :: Raw -> Raw -> IO Raw
foreign import ccall "shim_rows" cRows :: Raw -> Ptr CInt -> CInt -> IO Raw
foreign import ccall "shim_item" cItem :: Raw -> IO Double
foreign import ccall "shim_same" cSame :: Raw -> Raw -> IO CInt
foreign import ccall "shim_adamw" cAdamW :: Ptr Raw -> CInt -> Ptr Raw -> CInt -> Double -> Double -> IO (Ptr COptimiser)
foreign import ccall "shim_step" cStep :: Ptr COptimiser -> Raw -> IO ()
foreign import ccall "&shim_free_adamw" cFreeAdamW :: FinalizerPtr COptimiser
foreign import ccall "shim_save" cSave :: CString -> Ptr Raw -> CInt -> IO ()
foreign import ccall "shim_load" cLoad :: CString -> Ptr Raw -> CInt -> IO ()

own :: IO Raw -> IO Tensor
own = (>>= newForeignPtr cFree)

withBoth :: Tensor -> Tensor -> (Raw -> Raw -> IO a) -> IO a
withBoth x y use = withForeignPtr x $ withForeignPtr y . use

withAll :: [Tensor] -> (Ptr Raw -> CInt -> IO a) -> IO a
withAll tensors use = withMany withForeignPtr tensors $ \raw -> withArrayLen raw $ \n array -> use array (fromIntegral n)

hasCuda :: IO Bool
hasCuda = toBool <$> cHasCuda

randomData, parameter :: Precision -> CInt -> CInt -> IO Tensor
randomData precision rows columns = own $ cRandom rows columns (fromBool (precision == BFloat16)) 0
parameter precision rows columns = own $ cRandom rows columns (fromBool (precision == BFloat16)) 1

linear :: Tensor -> Tensor -> Tensor -> IO Tensor
linear weight bias x = own $ withForeignPtr x $ withBoth weight bias . cLinear

tanhOf :: Tensor -> IO Tensor
tanhOf x = own $ withForeignPtr x cTanh

meanSquaredError :: Tensor -> Tensor -> IO Tensor
meanSquaredError x y = own $ withBoth x y cMse

selectRows :: [CInt] -> Tensor -> IO Tensor
selectRows rows x = own $ withForeignPtr x $ \raw -> withArrayLen rows $ \n array -> cRows raw array (fromIntegral n)

item :: Tensor -> IO Double
item x = withForeignPtr x cItem

same :: Tensor -> Tensor -> IO Bool
same x y = toBool <$> withBoth x y cSame

-- | Two parameter groups: the first with weight decay, the second with none.
adamW :: Double -> Double -> [Tensor] -> [Tensor] -> IO (ForeignPtr COptimiser)
adamW rate decay decayed plain =
  withAll decayed (\ds dn -> withAll plain $ \ps pn -> cAdamW ds dn ps pn rate decay) >>= newForeignPtr cFreeAdamW

step :: ForeignPtr COptimiser -> Tensor -> IO ()
step optimiser loss = withForeignPtr optimiser $ withForeignPtr loss . cStep

save :: FilePath -> [Tensor] -> IO ()
save path tensors = withCString path $ withAll tensors . cSave

load :: FilePath -> Int -> IO [Tensor]
load path count = withCString path $ \name -> allocaArray count $ \array -> do
  cLoad name array (fromIntegral count)
  (peekArray count >=> mapM (newForeignPtr cFree)) array
