! hangs NAME: as hangs.c.
module ocean
  implicit none
contains
  ! Its array is larger than what brood copies of a stack.
  subroutine relax(cells)
    integer, intent(in) :: cells
    real, volatile :: field(cells)
    field = 1
    do while (field(cells) > 0); call sleep(1); end do ! @relax
  end subroutine
end module

program model
  use ocean ! @use
  implicit none
  include 'mpif.h'
  integer :: rank, error, total, status(MPI_STATUS_SIZE)
  character(16) :: name

  call MPI_Init(error)
  call MPI_Comm_rank(MPI_COMM_WORLD, rank, error)
  call MPI_Barrier(MPI_COMM_WORLD, error)
  call get_command_argument(1, name)

  if (name == 'relax' .and. rank == 1) call relax(200000 * rank) ! @step
  if (name == 'sends' .and. rank < 2) call MPI_Ssend(rank, 1, MPI_INTEGER, 1 - rank, 0, MPI_COMM_WORLD, error) ! @send
  if (name == 'tag' .and. rank == 0) call MPI_Recv(total, 1, MPI_INTEGER, 2, 9, MPI_COMM_WORLD, status, error) ! @receive
  call MPI_Allreduce(rank, total, 1, MPI_INTEGER, MPI_SUM, MPI_COMM_WORLD, error) ! @sum
  call MPI_Finalize(error)
end program
